from pydantic import NonNegativeFloat
from torch import Tensor

from fedsim import Cohort, Update

from .fedper import FedPer


class FedRep(FedPer):
    """FedPer in two phases: first the head alone, and then the body alone.

    The body trains for `client.epochs`. In each phase the other part stays bit for bit.

    Collins et al., "Exploiting Shared Representations for Personalized Federated Learning",
    ICML 2021.
    """

    head_epochs: NonNegativeFloat = 1
    """The length of the first phase. The authors take 10."""

    def train(self, cohort: Cohort, z: Tensor) -> Update:
        cohort.descend(z, part=self.kept_part(), epochs=self.head_epochs)
        return Update(send={"delta": cohort.descend(z, part=~self.kept_part()).sub_(z)})
