"""`fedsim.attacks.attack`: from a recorded update to an attack folder."""

import logging
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from fedsim.core.accelerators import chosen_device
from fedsim.core.errors import InputError, suggest
from fedsim.core.limits import require_disk
from fedsim.core.randomness import seeded
from fedsim.core.storage.folders import require_empty, unused_path
from fedsim.experiments.runs.signals import Signals
from fedsim.experiments.runs.trust import Consent
from fedsim.experiments.scenario.draft import Draft
from fedsim.experiments.scenario.scenario import validate_section
from fedsim.experiments.scenario.unused import unused_option_notices
from fedsim.training.process import training_process
from fedsim.training.tasks import Loss

from .cases.case import Case, UnattackableError, combined
from .cases.choice import Rounds, chosen_series, only_series, unseen_by_the_server
from .cases.external import external_case
from .cases.recorded import RecordedRun
from .methods import METHODS
from .methods.method import Method
from .optimisation.device import tensors_on
from .optimisation.progress import progress_of
from .optimisation.search import Search
from .reporting.attack_folder import write_reconstruction, write_text, writing_results
from .reporting.threat import (
    NO_PROOF,
    assumed_settings,
    general_caveats,
    known_settings,
    threat_model,
)
from .results import AttackResult, add
from .text.attack import read_text

logger = logging.getLogger(__name__)

_PICTURE_BYTES = 100_000


def attack(
    source: str | os.PathLike[str],
    *,
    round: int | None = None,
    rounds: Rounds | None = None,
    client: int | None = None,
    method: str = "auto",
    labels: Literal["infer", "known"] = "infer",
    options: Mapping[str, Any] | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    model: nn.Module | str | None = None,
    loss: Loss | None = None,
    quiet: bool = False,
    cohort_sum: bool = False,
    trust_code: bool = False,
    accept_changes: bool = False,
    device: str = "auto",
) -> AttackResult:
    """Reconstruct a client's samples from its update, and return the content of result.json.

    Args:
        source: A run folder with recorded updates, or a TOML file that describes another's.
        round: With `client`, which update. Either may be left out if that leaves one.
        rounds: Several of one client's updates, which are combined: numbers, or a text such as
            "1-20" or "all".
        client: See `round`.
        method: An attack of `fedsim list attacks`.
        labels: "known" tells the attacker the labels, from the recorded truth.
        options: The method's options, such as {"iterations": 200}.
        seed: Decides the attack's starting points.
        out: The attack folder, new or empty. Default: a new one in the run folder's `attacks`.
        model: The run's module if it was a live one, or "file.py:function" if its file has moved.
        loss: The run's loss, if it was a live one.
        quiet: Show no progress.
        cohort_sum: Attack the sum of a round's recorded updates, as under secure aggregation.
        trust_code: Run the model's file although the run is somebody else's.
        accept_changes: Build the model although its file was edited after the run.
        device: "cpu", "cuda", or "auto" for CUDA where there is one.

    On Ctrl-C the best reconstruction so far is written, and `KeyboardInterrupt` is raised.
    """
    chosen = choose_method(method, dict(options or {}))
    place = chosen_device(device, "--device")
    if labels not in ("infer", "known"):
        raise InputError(
            f"--labels: '{labels}' is not known. {suggest(labels, ['infer', 'known'])}"
        )
    path, signals = Path(source).expanduser(), Signals()
    live = {name: value for name, value in (("model", model), ("loss", loss)) if value is not None}
    consent = Consent(trust_code, accept_changes)
    with signals.handled(), training_process(), seeded(seed, "attack"):
        if path.is_file():
            if cohort_sum or any(choice is not None for choice in (round, rounds, client)):
                raise InputError(
                    f"{path} describes one update. Leave out --round, --rounds, --client and --sum."
                )
            case, unseen = external_case(path, live, consent), []
        else:
            found = chosen_series(path, round, rounds, client, cohort_sum)
            series = only_series(path, found, combines_rounds=rounds is not None)
            run = RecordedRun(path, live, consent)
            case = combined(list(series.cases(run)))
            unseen = unseen_by_the_server(run.folder, [series])
        stem = f"{case.default_folder}-{method}"
        folder = unused_path(stem) if out is None else Path(out).expanduser()
        require_empty(folder)
        for notice in unused_option_notices("", chosen, chosen.unused_on(case.view)).values():
            logger.warning("%s", notice)
        _require_attackable(case, chosen, method, labels == "known")
        is_text = case.view.space.is_text
        unmodelled = ([] if is_text else chosen.unmodelled(case.view)) + general_caveats(case.view)
        unmodelled += unseen
        result: AttackResult = {
            "method": method,
            "options": chosen.model_dump(),
            "seed": seed,
            "labels": labels,
            "status": "stopped",
            "findings": [],
            "threat_model": threat_model(case, labels),
            "settings": known_settings(case.view),
            "unmodelled": unmodelled,
            "caveats": [*unmodelled, *([] if is_text else chosen.shortened()), NO_PROOF],
            "folder": str(folder),
        }
        add(result, case.origin)
        if assumed := assumed_settings(case.view):
            result["assumed_settings"] = assumed
        if is_text:
            _attack_text(case, folder, result)
        else:
            _reconstruct(chosen, case, folder, result, signals, quiet, place)
        return result


def choose_method(name: str, options: dict[str, Any]) -> Method:
    cls = METHODS.resolve(name)
    for option in options:
        if not cls.accepts(option):
            raise InputError(
                f"{name} has no option '{option}'. {suggest(option, cls.option_names())}"
            )
    method = validate_section(cls, "", options, Draft.read({}))
    assert isinstance(method, Method)
    return method


def _require_attackable(case: Case, method: Method, name: str, labels_known: bool) -> None:
    if len(case.views) > 1 and not (method.combines_rounds or case.view.space.is_text):
        raise InputError(f"{name} attacks one round. Give --round, or use --method auto or awa.")
    if labels_known and case.labels is None:
        raise InputError(
            "--labels known: the labels were not kept. Use --labels infer, or run the scenario "
            "with record.truth = true."
        )
    if not case.view.is_informative:
        raise UnattackableError(
            "This update is zero or not finite, and tells nothing. "
            + (case.view.rounding or "Attack another.")
        )


def _attack_text(case: Case, folder: Path, result: AttackResult) -> None:
    started = time.perf_counter()
    found = read_text(case.views, case.public, torch.Generator().manual_seed(result["seed"]))
    result["method"], result["options"], result["labels"] = found.method, {}, "infer"
    result["threat_model"] = threat_model(case, None if found.labels is None else "infer")
    result["unmodelled"][:0] = result["caveats"][:0] = found.unmodelled
    result["status"], result["seconds"] = "completed", time.perf_counter() - started
    with writing_results(folder):
        write_text(folder, case, found, result)


def _reconstruct(
    method: Method,
    case: Case,
    folder: Path,
    result: AttackResult,
    signals: Signals,
    quiet: bool,
    device: torch.device,
) -> None:
    with tensors_on(device):
        # The search gets only the observation, and the labels if the attacker is told them.
        told = case.labels if result["labels"] == "known" else None
        generator = torch.Generator(device).manual_seed(result["seed"])
        public = None if case.public is None else case.public.to(device)
        search = Search(
            case.views_on(device), None if told is None else told.to(device), generator, public
        )
        search.best = search.initial_guess(0)  # refuses labels that cannot be inferred
    needed = search.best.inputs.nbytes + _PICTURE_BYTES
    require_disk(needed, folder, "The reconstruction", "Make room, or give another --out.")
    with writing_results(folder):
        started = time.perf_counter()

        def write() -> None:
            assert search.best is not None
            add(result, search.diagnostics)
            result["seconds"], result["evaluations"] = time.perf_counter() - started, search.done
            result["device"] = device.type
            with signals.deferred():
                write_reconstruction(folder, case, search.best, result)

        try:
            with tensors_on(device), progress_of(search, result["method"], quiet):
                search.best = method.reconstruct(search)
        except KeyboardInterrupt:
            logger.warning("Stopped. The best reconstruction so far is in %s.", folder)
            write()
            raise
        result["status"] = "completed"
        write()
