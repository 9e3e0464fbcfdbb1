from pydantic import Field

from fedsim import Aggregate, Replies, Server

from .own_models import OwnModels, publish


class EASGD(OwnModels):
    """Elastic averaging SGD: the clients' own models are tied to a centre, which is published.

    With a = elasticity / the cohort's size, and old values on the right:

        x_i <- x_i - lr grad f_i(x_i) - a (x_i - c)
        c   <- c + a sum_i (x_i - c)

    Limit: the tie is weak and acts only on a round's clients. With small cohorts of unlike clients
    their models stay apart, and the centre can be worse than FedAvg's model.

    Zhang, Choromanska and LeCun, "Deep Learning with Elastic Averaging SGD", NeurIPS 2015.
    """

    elasticity: float = Field(0.9, gt=0, lt=1)
    """How far the centre moves toward the cohort's mean in a round (beta in the paper)."""

    def aggregate(self, server: Server, replies: Replies) -> Aggregate:
        x, centre = server.rows("models", replies.clients), server.model
        stretch = self.elasticity / len(replies) * (x - centre.to(x.dtype))
        x += replies.each("step") - stretch
        return publish(server, replies, x, centre + stretch.sum(dim=0))
