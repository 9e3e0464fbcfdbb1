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

from .attack_folder import write_reconstruction, write_text, writing_results
from .cases import Case, RecordedRun, recorded_case
from .cohort_sum import summed_case
from .device import tensors_on
from .external import external_case
from .methods import METHODS
from .methods.method import Method
from .progress import progress_of
from .search import Search
from .text_attack import read_text
from .threat import NO_PROOF, general_caveats, threat_model

logger = logging.getLogger(__name__)

_PICTURE_BYTES = 100_000


class UninformativeError(InputError):
    """An update that tells nothing."""


def attack(
    source: str | os.PathLike[str],
    *,
    round: int | None = None,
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
) -> dict[str, Any]:
    """Reconstruct a client's samples from its update, and return the content of result.json.

    Args:
        source: A run folder with recorded updates, or a TOML file that describes another's.
        round: With `client`, which update. Either may be left out if that leaves one.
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
        if cohort_sum:
            case = summed_case(RecordedRun(path, live, consent), round, client)
        elif path.is_file():
            case = external_case(path, live, consent)
        else:
            case = recorded_case(path, round, client, live, consent)
        stem = f"{case.default_folder}-{method}"
        folder = unused_path(stem) if out is None else Path(out).expanduser()
        require_empty(folder)
        for notice in unused_option_notices("", chosen, chosen.unused_on(case.view)).values():
            logger.warning("%s", notice)
        _require_attackable(case, labels == "known")
        result: dict[str, Any] = {
            **case.origin,
            "method": method,
            "options": chosen.model_dump(),
            "seed": seed,
            "labels": labels,
            "threat_model": threat_model(case.view, labels),
            "settings": case.view.settings.model_dump(exclude_none=True)
            | {"samples": case.view.samples, "steps": case.view.steps},
            "caveats": [*chosen.caveats(case.view), *general_caveats(case.view), NO_PROOF],
            "folder": str(folder),
        }
        if case.view.space.spec.kind == "tokens":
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


def _require_attackable(case: Case, labels_known: bool) -> None:
    if labels_known and case.labels is None:
        raise InputError(
            "--labels known: the labels were not kept. Use --labels infer, or run the scenario "
            "with record.truth = true."
        )
    if not case.view.is_informative:
        raise UninformativeError(
            "This update is zero or not finite, and tells nothing. Attack another."
        )


def _attack_text(case: Case, folder: Path, result: dict[str, Any]) -> None:
    found = read_text(case, torch.Generator().manual_seed(result["seed"]))
    threat = threat_model(case.view, "infer" if "labels" in found else None)
    result |= {"method": "embedding rows", "options": {}, "labels": "infer"}
    result |= {"threat_model": threat, "status": "completed"}
    with writing_results(folder):
        write_text(folder, case, found, result)


def _reconstruct(
    method: Method,
    case: Case,
    folder: Path,
    result: dict[str, Any],
    signals: Signals,
    quiet: bool,
    device: torch.device,
) -> None:
    with tensors_on(device):
        # The search gets only the observation, and the labels if the attacker is told them.
        told = case.labels if result["labels"] == "known" else None
        generator = torch.Generator(device).manual_seed(result["seed"])
        search = Search(case.view.to(device), None if told is None else told.to(device), generator)
        search.best = search.initial_guess(0)  # refuses labels that cannot be inferred
    needed = search.best.inputs.nbytes + _PICTURE_BYTES
    require_disk(needed, folder, "The reconstruction", "Make room, or give another --out.")
    with writing_results(folder):
        started = time.perf_counter()
        try:
            with tensors_on(device), progress_of(search, result["method"], quiet):
                search.best = method.reconstruct(search)
            result["status"] = "completed"
        except KeyboardInterrupt:
            result["status"] = "stopped"
            logger.warning("Stopped. The best reconstruction so far is in %s.", folder)
            raise
        finally:
            if "status" in result:
                spent = {"seconds": time.perf_counter() - started, "evaluations": search.done}
                result |= search.diagnostics | spent | {"device": device.type}
                with signals.deferred():
                    write_reconstruction(folder, case, search.best, result)
