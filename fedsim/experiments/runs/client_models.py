"""clients.safetensors: what each client has of a model of its own, with a row for each."""

import logging

import torch
from torch import Tensor

from fedsim.experiments.run_folder import RunFolder
from fedsim.experiments.runs.checkpoint import Checkpoints
from fedsim.experiments.runs.experiment import Experiment
from fedsim.federation.node.kept_state import kept_as_state, kept_in
from fedsim.federation.server.state import OWN_MODELS, ServerState

logger = logging.getLogger(__name__)

_MOST_KEPT_BYTES = 2**30


def client_models(
    experiment: Experiment, state: ServerState, folder: RunFolder
) -> dict[str, Tensor]:
    """Nothing where there is none, or where it stays on real devices."""
    if experiment.scenario.strategy.own_models:
        layout, floats = experiment.assembled.model.layout, state.own_floats
        assert floats is not None
        values = layout.parameters.split(state.rows[OWN_MODELS]) + layout.floats.split(floats)
        return dict(zip(layout.parameters.names + layout.floats.names, values, strict=True))
    is_final = state.round == experiment.scenario.rounds
    is_kept_here = experiment.setup.sharing.keeps and experiment.remote is None
    return _kept_parts(experiment, folder) if is_final and is_kept_here else {}


def _kept_parts(experiment: Experiment, folder: RunFolder) -> dict[str, Tensor]:
    """From the checkpoint, since they are in no reply."""
    sharing, population = experiment.setup.sharing, len(experiment.coordinator.federation.sizes)
    initial = kept_as_state(sharing.initial_kept)
    if population * sum(value.nbytes for value in initial.values()) > _MOST_KEPT_BYTES:
        logger.warning("The clients' kept parts take over 1 GB, so only the checkpoint has them.")
        return {}
    rows = {name: value.repeat(population, 1) for name, value in initial.items()}
    for snapshot in Checkpoints(folder, population, can_fall_back=False).clients():
        for name, stored in rows.items():
            stored[torch.from_numpy(snapshot.clients)] = snapshot.rows[name]
    kept, layout = kept_in(rows, sharing.kept), sharing.kept
    assert kept is not None
    values = layout.parameters.split(kept.parameters) + layout.split_buffers(kept.buffers)
    return dict(zip(layout.parameters.names + layout.buffer_names, values, strict=True))
