"""clients.safetensors: the tensors in which each client's model differs from the saved one.

They have a row for each client. Beyond 1 GB, the rows go on in clients-2.safetensors and so forth.
"""

import logging
from collections.abc import Iterator
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from torch import Tensor

from fedsim.core.errors import InputError, RunError
from fedsim.core.randomness import Integers
from fedsim.core.storage.tensor_files import DamagedFileError, save_tensors, verify
from fedsim.experiments.run_folder import RunFolder
from fedsim.experiments.runs.experiment import Experiment
from fedsim.federation.server.nodes import Nodes
from fedsim.federation.server.state import ServerState

logger = logging.getLogger(__name__)

_FILE_BYTES, _MESSAGE_BYTES = 2**30, 2**26
_WRITE_THEM = "`fedsim resume` writes them, also for a run that has ended."


def describe_clients(experiment: Experiment) -> dict[str, Any]:
    """For run.json."""
    layout = experiment.coordinator.client_models.layout
    have_models = bool(layout.parameters.names + layout.buffer_names)
    return {"count": len(experiment.plan.federation.sizes), "have_models": have_models}


def write_client_models(
    experiment: Experiment, state: ServerState, nodes: Nodes | None, folder: RunFolder
) -> None:
    """`nodes` is None unless they hold the clients' state after this very round.

    Earlier files are removed first, so that no client's model is older than the server's.
    """
    for path in list(_files(folder))[::-1]:
        path.unlink()
    models, population = experiment.coordinator.client_models, len(experiment.plan.federation.sizes)
    shared = _shared_values(experiment, state)
    row_bytes = sum(value.nbytes for value in shared.values())
    if not row_bytes or (models.are_with_clients and not _may_collect(experiment, nodes)):
        return
    checkpoint = sum(p.stat().st_size for p in folder.path.glob("**/*.safetensors") if _is_state(p))
    if population * row_bytes > max(_FILE_BYTES, 2 * checkpoint):
        logger.warning(
            "The clients' models are not saved: they would take %.1f GB, far more than the "
            "checkpoint.",
            population * row_bytes / 1e9,
        )
        return
    sizes = experiment.plan.federation.sizes.numpy()
    try:
        for number, clients in enumerate(_pieces(np.arange(population), _FILE_BYTES // row_bytes)):
            rows = {name: v.expand(len(clients), *v.shape).clone() for name, v in shared.items()}
            asked = clients[sizes[clients] > 0] if models.are_with_clients else clients
            for some in _pieces(asked, _MESSAGE_BYTES // row_bytes):
                for name, values in models.rows(state, nodes, some).items():
                    rows[name][some - clients[0]] = values.to(rows[name].dtype)
            save_tensors(_file(folder, number), rows)
    except RunError as error:
        logger.warning("The clients' models could not be collected: %s", error)


def read_client_model(folder: RunFolder, client: int) -> dict[str, Tensor]:
    """Nothing if the server's model serves every client."""
    manifest, row = folder.read_json(folder.manifest), client
    with folder.reading():
        about = manifest.get("clients", {})
        population = about.get("count")
    if population is not None and client >= population:
        raise InputError(f"--client: {folder.path} has the clients 0 to {population - 1}.")
    if about.get("have_models") is False:
        return {}
    for path in _files(folder):
        try:
            verify(path, needs_checksum=False)
        except DamagedFileError as error:
            raise InputError(f"{error}. {_WRITE_THEM}") from error
        with safe_open(path, "pt") as file:
            stored = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            if row < (rows := next(iter(stored.values())).get_shape()[0]):
                return {name: values[row] for name, values in stored.items()}
        row -= rows
    if "devices" in manifest:
        raise InputError("--client: real devices keep their models, so the server has none.")
    raise InputError(
        f"--client: {folder.path} holds no model of client {client}. {_WRITE_THEM} It does not if "
        "they would be very large, or would show a private run's data."
    )


def _may_collect(experiment: Experiment, nodes: Nodes | None) -> bool:
    """A personal model has no noise, and unlike a kept part is not among a run's disclosures."""
    privacy = experiment.scenario.privacy
    is_private = privacy is not None and privacy.adds_noise
    would_leak = is_private and experiment.plan.requirements.has_personal_models
    return nodes is not None and not experiment.plan.on_devices and not would_leak


def _shared_values(experiment: Experiment, state: ServerState) -> dict[str, Tensor]:
    """The server's values of the personal tensors, which serve a client without samples."""
    whole, personal = experiment.plan.sharing.whole, experiment.coordinator.client_models.layout
    parameters, buffers = experiment.coordinator.evaluator.whole_model(state.model, state.buffers)
    values = whole.parameters.split(parameters) + whole.split_buffers(buffers)
    named = dict(zip(whole.parameters.names + whole.buffer_names, values, strict=True))
    return {name: named[name] for name in personal.parameters.names + personal.buffer_names}


def _pieces(clients: Integers, most: int) -> list[Integers]:
    return [clients[first : first + (most or 1)] for first in range(0, len(clients), most or 1)]


def _is_state(path: Path) -> bool:
    return path.name.startswith(("checkpoint", "segment"))


def _file(folder: RunFolder, number: int) -> Path:
    return (
        folder.client_models.with_stem(f"clients-{number + 1}") if number else folder.client_models
    )


def _files(folder: RunFolder) -> Iterator[Path]:
    return takewhile(Path.exists, (_file(folder, number) for number in count()))
