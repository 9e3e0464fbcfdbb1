"""Samples from the run's data that no recorded client trained on."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from fedsim.core.storage.tensor_files import load_tensors
from fedsim.data.samples import Samples
from fedsim.federation.stages.recording.store import reference_path

from .space import InputSpace


@dataclass(frozen=True)
class Reference:
    samples: Samples
    """In the attack's input space, and in random order."""
    owners: Tensor
    """The client that held each sample, or -1 for the server."""
    trained_on: bool
    """Whether other clients trained on them, for want of held-out samples."""


def read_reference(run: Path, space: InputSpace) -> Reference | None:
    if not (path := reference_path(run)).exists():
        return None
    stored = load_tensors(path, "Delete it, and blind guesses will do without it.")
    samples = Samples(space.from_model(stored["inputs"]), stored["labels"])
    return Reference(samples, stored["owners"], bool(stored["trained_on"]))
