"""The server's own samples, on which a strategy works as it does on a client's."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fedsim.core.randomness import hashed
from fedsim.data.augmentation import Augmentation
from fedsim.data.samples import ClientData, SampleStore
from fedsim.federation.cohort import Cohort
from fedsim.training.backends.loop.backend import LoopBackend
from fedsim.training.layout import Buffers
from fedsim.training.local_training import LocalTraining
from fedsim.training.model import Model
from fedsim.training.settings import ClientSettings
from fedsim.training.sharing import Sharing
from fedsim.training.trainer import Trainer

# A value that is given for one of these keys puts the scenario's values of those out of force.
_OUTDATES = {
    "optimizer": {"lr", "momentum", "nesterov", "betas", "weight_decay"},
    "momentum": {"nesterov"},
    "epochs": {"steps"},
}


@dataclass(frozen=True)
class OwnSamples:
    samples: SampleStore
    """Scaled, and on the `device`."""
    device: torch.device
    model: Model
    sharing: Sharing
    settings: ClientSettings
    augmentation: Augmentation | None
    seed: int

    def cohort(self, round: int, lr: float, buffers: Buffers, changes: dict[str, Any]) -> Cohort:
        """See `Server.as_client`. One client gains nothing from batching, so it takes the loop."""
        outdated = {key for changed in changes for key in _OUTDATES.get(changed, ())}
        usual = {
            key: v for key, v in (dict(self.settings) | {"lr": lr}).items() if key not in outdated
        }
        settings = ClientSettings(**usual | changes)
        self.samples.start_loading()
        data = ClientData.from_owners(self.samples, np.zeros(len(self.samples), np.int64), 1)
        backend = LoopBackend(self.model.copy_to(self.device), settings)
        seed = int(hashed(self.seed, "server's samples")[0])  # or it would draw as client 0 does
        trainer = Trainer(backend, data, seed, self.augmentation, self.sharing)
        epochs = settings.epochs_of(data.sizes)
        training = LocalTraining(trainer, data.clients, epochs, buffers, round, settings.lr)
        return Cohort(training, state={}, received={})
