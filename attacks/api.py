"""`fedsim.attacks.attack`: from a recorded update to an attack folder."""

import logging
import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, Literal

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from torch import Tensor, nn

from fedsim.core.errors import InputError, suggest
from fedsim.core.limits import require_disk
from fedsim.core.randomness import seeded
from fedsim.core.storage.disk_space import writing_to
from fedsim.core.storage.documents import write_json
from fedsim.core.storage.folders import locked, require_empty, unused_path
from fedsim.core.storage.tensor_files import save_tensors
from fedsim.data.samples import Samples
from fedsim.experiments.runs.signals import Signals
from fedsim.experiments.scenario.draft import Draft
from fedsim.experiments.scenario.scenario import validate_section
from fedsim.experiments.scenario.unused import unused_option_notices
from fedsim.training.process import training_process
from fedsim.training.tasks import Loss

from .cases import Case, recorded_case
from .external import external_case
from .methods import METHODS
from .methods.method import Method
from .pictures import draw_reconstruction
from .scoring import label_accuracy, score_inputs, score_words
from .search import Search
from .threat import NO_PROOF, general_caveats, threat_model
from .words import infer_words

logger = logging.getLogger(__name__)

_PICTURE_BYTES = 100_000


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

    On Ctrl-C the best reconstruction so far is written, and `KeyboardInterrupt` is raised.
    """
    chosen = choose_method(method, dict(options or {}))
    if labels not in ("infer", "known"):
        raise InputError(
            f"--labels: '{labels}' is not known. {suggest(labels, ['infer', 'known'])}"
        )
    path, signals = Path(source).expanduser(), Signals()
    live = {name: value for name, value in (("model", model), ("loss", loss)) if value is not None}
    with signals.handled(), training_process(), seeded(seed, "attack"):
        case = (
            external_case(path, live)
            if path.is_file()
            else recorded_case(path, round, client, live)
        )
        stem = f"{case.default_folder}-{method}"
        folder = unused_path(stem) if out is None else Path(out).expanduser()
        require_empty(folder)
        for notice in unused_option_notices("", chosen, chosen.unused_on(case.view)).values():
            logger.warning("%s", notice)
        search = _start_search(case, labels == "known", seed)
        result: dict[str, Any] = {
            **case.origin,
            "method": method,
            "options": chosen.model_dump(),
            "seed": seed,
            "labels": labels,
            "threat_model": threat_model(case.view, labels == "known"),
            "settings": case.view.settings.model_dump(exclude_none=True)
            | {"samples": case.view.samples, "steps": case.view.steps},
            "caveats": [*chosen.caveats(case.view), *general_caveats(case.view), NO_PROOF],
            "folder": str(folder),
        }
        if case.view.space.spec.kind == "tokens":
            return _write_words(folder, case, result | {"method": "embedding rows", "options": {}})
        search.best = search.initial_guess(
            0
        )  # refuses labels that cannot be inferred, before any file
        needed = search.best.inputs.nbytes + _PICTURE_BYTES
        require_disk(needed, folder, "The reconstruction", "Make room, or give another --out.")
        with _writing_results(folder):
            started = time.perf_counter()
            try:
                _reconstruct(chosen, search, method, quiet)
                result["status"] = "completed"
            except KeyboardInterrupt:
                result["status"] = "stopped"
                logger.warning("Stopped. The best reconstruction so far is in %s.", folder)
                raise
            finally:
                if "status" in result:
                    result["seconds"] = time.perf_counter() - started
                    with signals.deferred():
                        _write_reconstruction(folder, case, search, result)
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


@contextmanager
def _writing_results(folder: Path) -> Iterator[None]:
    """If the disk fills up, the folder is left empty for the same command to use again."""
    with locked(folder), writing_to(folder):
        try:
            yield
        except OSError:
            for part in folder.glob("reconstruction.*"):
                part.unlink()
            raise


def _start_search(case: Case, labels_known: bool, seed: int) -> Search:
    """Give the search only the observation, and the labels if the attacker is told them."""
    if labels_known and case.labels is None:
        raise InputError(
            "--labels known: the labels were not kept. Use --labels infer, or run the scenario "
            "with record.truth = true."
        )
    if not case.view.steps or not case.view.update.any() or not case.view.update.isfinite().all():
        raise InputError("This update is zero or not finite, and tells nothing. Attack another.")
    return Search(
        case.view, case.labels if labels_known else None, torch.Generator().manual_seed(seed)
    )


def _reconstruct(method: Method, search: Search, name: str, quiet: bool) -> None:
    console, total, done = (
        Console(stderr=True, quiet=quiet),
        method.planned_iterations(search.view),
        count(1),
    )
    live = console.is_interactive or console.is_jupyter
    columns = (
        MofNCompleteColumn(),
        BarColumn(20),
        TimeRemainingColumn(),
        TextColumn("{task.description}"),
    )
    with Progress(TextColumn(name), *columns, console=console, disable=quiet or not live) as bar:
        task = bar.add_task("", total=total)

        def advance(loss: float) -> None:
            number, text = next(done), f"matching loss {loss:.4g}"
            bar.update(task, completed=number, description=text)
            if number % math.ceil(total / 10) == 0 and not live:
                console.out(f"{name} {number}/{total}  {text}", highlight=False)

        search.advance = advance
        search.best = method.reconstruct(search)


def _write_reconstruction(folder: Path, case: Case, search: Search, result: dict[str, Any]) -> None:
    assert search.best is not None
    space, truth, spec = case.view.space, case.truth, case.view.space.spec
    found = Samples(search.best.inputs.nan_to_num(), search.best.targets)
    space.clamp_(found.inputs)
    labels: Tensor = found.targets
    if spec.classes:
        result["label_counts"] = {
            spec.classes[k]: n for k, n in enumerate(labels.bincount().tolist()) if n
        }
    else:
        mean, std = spec.target_scaling.affine(2)
        labels = labels * std + mean
    result |= search.diagnostics | {"matching_loss": search.best.loss}
    title = f"{result['method']}, labels {'known' if result['labels'] == 'known' else 'inferred'}"
    if truth is not None:
        result |= score_inputs(found.inputs, truth.inputs, space.is_image)
        result |= {"label_accuracy": label_accuracy(labels, truth.targets)} if spec.classes else {}
        result["blind_guess"] = score_inputs(
            space.blind_guess(len(truth)), truth.inputs, space.is_image
        )
        if space.is_image:
            title += f": {result['psnr']:.1f} dB (blind guess {result['blind_guess']['psnr']:.1f})"
    tensors = {"inputs": space.to_original_units(found.inputs), "labels": labels}
    save_tensors(folder / "reconstruction.safetensors", tensors)
    draw_reconstruction(found, truth, spec, title, folder / "reconstruction.png")
    write_json(folder / "result.json", result)


def _write_words(folder: Path, case: Case, result: dict[str, Any]) -> dict[str, Any]:
    words = infer_words(case.view)
    result |= {"status": "completed", "words": words.tolist()}
    if vocabulary := case.view.space.spec.vocabulary:
        result["text"] = [vocabulary[token] for token in result["words"] if token]
    if case.truth is not None:
        result |= score_words(words, case.truth.inputs)
    with _writing_results(folder):
        save_tensors(folder / "reconstruction.safetensors", {"words": words})
        write_json(folder / "result.json", result)
    return result
