"""`fedsim.attacks.plant`: a run's clients, trained again by a server that lies."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

import fedsim
from fedsim.core.errors import InputError
from fedsim.core.notices import collected_notices
from fedsim.core.progress import announce
from fedsim.core.randomness import seeded
from fedsim.core.storage.folders import require_empty, unused_path
from fedsim.data.samples import Samples
from fedsim.experiments.runs.stored_run import open_run
from fedsim.experiments.runs.trust import Consent, require_trust
from fedsim.experiments.scenario.draft import Draft
from fedsim.federation.stages.recording.store import recorded
from fedsim.training.objective import Terms
from fedsim.training.planted_weights import sign_of_planting

from ..cases.choice import chosen_series
from ..cases.cohort_sum import joined
from ..cases.observation import Observation
from ..cases.recorded import RecordedRun, truth_of
from ..client.dropout import switched_on
from ..optimisation.decoder import Decoder
from ..reporting.attack_folder import writing_results
from ..results import PlantingResult
from .outcome import Outcome
from .server import LyingServer

_SERVERS_CHOICE = ("strategy", "record", "compression", "sweep", "adversary", "incentive")


def plant(
    source: str | os.PathLike[str],
    *,
    rounds: int = 20,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    model: nn.Module | str | None = None,
    quiet: bool = False,
    trust_code: bool = False,
    accept_changes: bool = False,
) -> PlantingResult:
    """Simulate a server that plants weights, and return the content of result.json.

    The run's clients train on their data again, under secure aggregation and with the run's
    `[client]` and `[privacy]`. The server reads only the sums.

    Args:
        source: The folder of a run with `record.truth`, whose data is still there.
        rounds: How many rounds the server lies for.
        seed: Decides where it aims its traps.
        out: A new or empty folder. Default: a new one in the run folder's `attacks`.
        model: The run's module if it was a live one, or "file.py:function" if its file has moved.
        quiet: Show no progress.
        trust_code: Run the scenario's Python files although the run is somebody else's.
        accept_changes: Build the model although its file was edited after the run.
    """
    path, consent = Path(source).expanduser(), Consent(trust_code, accept_changes)
    if rounds < 1:
        raise InputError("rounds: the server must lie for at least one. Give 1 or more.")
    latest = max(chosen_series(path), key=lambda series: series.rounds[-1])
    stored = open_run(path, consent)
    require_trust(stored.document, Draft(stored.document, "run", stored.folder.scenario), consent)
    with seeded(seed, "planting"):
        run = RecordedRun(path, {} if model is None else {"model": model}, consent)
        case = run.case(latest.rounds[-1], latest.clients[0])
        if case.public is None:
            raise InputError(
                f"{path} kept no public samples, which the server aims with. Run the scenario with "
                "record.truth = true."
            )
        folder = (
            unused_path(run.folder.attacks / "plant") if out is None else Path(out).expanduser()
        )
        require_empty(folder)
        view = replace(case.view, terms=Terms())
        cohort = max(row["cohort"] for row in run.folder.read_metrics())
        server = LyingServer(view, case.public, cohort * view.samples, rounds, seed)
        if not quiet:
            announce(f"Training for {rounds} rounds on planted weights.")
        truth = _train(stored.document, view, server, rounds)
        features, claimed_in = server.claims()
        claims = _as_samples(view, server, features, case.public, seed)
        refused = _share_refused(view, list(server.models.values())[:rounds], truth)
        outcome = Outcome(case, joined(truth), claims, claimed_in, rounds)
        result = outcome.result(refused, seed, folder)
    with writing_results(folder):
        outcome.write(folder, result)
    return result


def _train(
    document: dict[str, Any], view: Observation, server: LyingServer, rounds: int
) -> list[Samples]:
    """Return the samples of each client that took part, for the scorer."""
    scenario = {key: value for key, value in document.items() if key not in _SERVERS_CHOICE}
    keys = {"rounds": rounds, "record.truth": True, "runtime": {"device": "cpu"}}
    keys |= {"server.secure_aggregation": True, "server.evaluate_every": 0}
    model = view.model.copy_to(view.model.device)
    model.write(server.plant(1), view.buffers)
    live: dict[str, Any] = {"model": model.module, "strategy": server.strategy()}
    with (
        tempfile.TemporaryDirectory() as out,
        collected_notices(),  # they are not the user's
        switched_on(model.module, view.dropout),
    ):
        folder = fedsim.run(scenario, overrides=keys, out=out, quiet=True, **live).folder
        each = (truth_of(folder, *update, view.space) for update in recorded(folder))
        return [samples for samples in each if samples is not None]


def _as_samples(
    view: Observation, server: LyingServer, features: Tensor, public: Samples, seed: int
) -> Tensor:
    space = view.space
    if server.sees_inputs or not len(features):
        shape = len(features), *space.spec.input_shape
        return space.settled(space.from_model(features.reshape(shape)))
    generator = torch.Generator().manual_seed(seed)
    return Decoder(lambda images, _: server.traps.features(images), public.inputs, generator)(
        features
    )


def _share_refused(view: Observation, models: list[Tensor], clients: list[Samples]) -> float:
    """Of some pairs of a planted model and a client, by the check that a real device makes."""
    verdicts = []
    for number, parameters in enumerate(models):
        own = clients[number % len(clients)]
        samples = Samples(view.space.to_model(own.inputs), own.targets)
        verdicts.append(sign_of_planting(view.model.at(parameters, view.buffers), samples))
    return fmean(verdict is not None for verdict in verdicts)
