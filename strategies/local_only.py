from fedsim import Aggregate, Replies, Server

from .own_models import OwnModels, publish


class LocalOnly(OwnModels):
    """The lower bound: every client trains alone, and nothing is shared.

    The reported loss and accuracy are the mean over the clients' own models. The saved model is
    that of the client with the most samples.

    Limit: a model that has seen one client's samples serves the common test set worse.
    """

    shares_model = False

    def _communicates(self) -> bool:
        return type(self).aggregate is not LocalOnly.aggregate  # a subclass may mix the models

    def aggregate(self, server: Server, replies: Replies) -> Aggregate:
        x = server.rows("models", replies.clients).add_(replies.each("step"))
        largest = server.federation.sizes.argmax(dim=0, keepdim=True)
        saved = x[replies.clients == largest]
        return publish(
            server, replies, x, (saved if len(saved) else server.rows("models", largest))[0]
        )
