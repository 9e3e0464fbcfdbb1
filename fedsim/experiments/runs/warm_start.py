"""`model.start_from`: what a new run takes from an earlier one. None of that run's code is run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from fedsim.core import user_files
from fedsim.core.errors import InputError, abridge
from fedsim.core.storage.tensor_files import load_tensors
from fedsim.data.spec import DataSpec
from fedsim.experiments.run_folder import RunFolder
from fedsim.models.stored_weights import StoredWeights
from fedsim.runtimes.runtime import Runtime
from fedsim.runtimes.superlink.runtime import ProcessRuntime

logger = logging.getLogger(__name__)


def earlier_spec(path: Path) -> DataSpec:
    """Weights mean something only for the inputs and classes that they were trained on."""
    with _opened(path) as folder:
        return folder.read_spec()


def earlier_weights(path: Path, scenario: dict[str, Any]) -> StoredWeights:
    """`scenario` is the new run's document."""
    with _opened(path) as folder:
        if not folder.model.exists():
            raise InputError(f"{path} holds no model yet. Finish it with `fedsim resume`.")
        manifest = folder.read_json(folder.manifest)
        tensors = load_tensors(
            user_files.source_of(folder.model), "`fedsim resume` writes it again."
        )
        with folder.reading():
            for caution in _cautions(folder, manifest, scenario):
                logger.warning("model.start_from: %s.", caution)
            return StoredWeights(tensors, manifest.get("frozen", {}).get("sha256"))


def require_weights_reach_nodes(module: nn.Module, runtime: Runtime) -> None:
    has_frozen = not all(value.requires_grad for value in module.parameters())
    if has_frozen and isinstance(runtime, ProcessRuntime):
        raise InputError(
            "model.start_from: Flower's processes build their own frozen weights, and so would not "
            'get that run\'s. Freeze nothing, or use runtime.kind = "local" or "ray".'
        )


def _cautions(
    folder: RunFolder, manifest: dict[str, Any], scenario: dict[str, Any]
) -> Iterator[str]:
    if (status := folder.status()) != "completed":
        yield f"the status of that run is '{status}'"
    if kept := manifest.get("kept"):
        yield f"that run's clients kept {abridge(kept)}, which so begin untrained"
    earlier = folder.read_scenario()
    is_same_data = all(earlier["data"].get(k) == scenario["data"].get(k) for k in ("name", "path"))
    if is_same_data and earlier["seed"] != scenario["seed"]:
        yield (
            "that run had this data and another seed, so it has trained on samples that this one "
            "holds out at random. Unless the data has a test set of its own, give both one seed"
        )


@contextmanager
def _opened(path: Path) -> Iterator[RunFolder]:
    try:
        yield RunFolder.existing(path)
    except InputError as error:
        raise InputError(f"model.start_from: {error}") from error
