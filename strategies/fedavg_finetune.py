from typing import Literal

from pydantic import NonNegativeFloat
from torch import Tensor

from fedsim import Cohort, Part, PersonalStrategy

from .fedavg import FedAvg


class FineTunedFedAvg(PersonalStrategy, FedAvg):
    """FedAvg, whose model each client tunes on its own samples before it uses it.

    Training is FedAvg's. For an evaluation each client descends from z, is scored with the result,
    and discards it.

    Wang et al., "Federated Evaluation of On-device Personalization", arXiv 1910.10252.
    """

    epochs: NonNegativeFloat = 1
    """Of the tuning; 0 is FedAvg."""
    tune: Literal["all", "head"] = "all"
    """The whole model, or only its last dense or convolutional layer."""

    def personal_model(self, cohort: Cohort, z: Tensor) -> Tensor:
        part = Part.head() if self.tune == "head" else None
        return cohort.descend(z, part=part, epochs=self.epochs)
