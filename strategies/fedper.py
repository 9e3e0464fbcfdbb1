from fedsim import Part, PartialStrategy

from .fedavg import FedAvg


class FedPer(PartialStrategy, FedAvg):
    """FedAvg on the model's body, under a head that each client keeps.

    Head and body train together, and only the body is sent. A client that has not yet trained has
    the initial head.

    Arivazhagan et al., "Federated Learning with Personalization Layers", arXiv 1912.00818.
    """

    head: list[str] | None = None
    """Patterns that name the head's layers, such as ["fc"]. Left out: the dense or convolutional
    layer that the model calls last."""

    def kept_part(self) -> Part:
        return Part.head() if self.head is None else Part(*self.head)
