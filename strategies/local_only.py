from fedsim import Aggregate, Replies, Server

from .own_models import OwnModels, publish


class LocalOnly(OwnModels):
    """The lower bound: every client trains alone, and nothing is shared.

    The reported loss and accuracy are the mean over the clients' own models. The saved model is
    that of the client with the most samples.
    """

    shares_model = False

    def aggregate(self, server: Server, replies: Replies) -> Aggregate:
        models = server.state["models"].index_add_(0, replies.clients, replies.each("step"))
        return publish(server, models, models[server.federation.sizes.argmax()])
