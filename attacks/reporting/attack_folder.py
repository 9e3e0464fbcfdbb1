"""Writing an attack's folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from fedsim.core.storage.atomic import write_atomically
from fedsim.core.storage.disk_space import writing_to
from fedsim.core.storage.documents import write_json
from fedsim.core.storage.folders import locked
from fedsim.core.storage.tensor_files import save_tensors
from fedsim.data.samples import Samples
from fedsim.data.tables.writer import to_csv

from ..assessment import assess
from ..assessment.blind import WEAK_BASELINE
from ..assessment.table_rows import as_rows, with_targets
from ..cases.case import Case
from ..optimisation.search import Guess
from ..results import AttackResult, add
from ..text.assessment import describe_text, text_findings
from ..text.attack import TextReading
from .findings import findings
from .pictures import draw_reconstruction
from .threat import NOT_TESTED


@contextmanager
def writing_results(folder: Path) -> Iterator[None]:
    """If the disk fills up, the folder is left empty for the same command to use again."""
    with locked(folder), writing_to(folder):
        try:
            yield
        except OSError:
            for pattern in ("reconstruction.*", "roc.*"):
                for part in folder.glob(pattern):
                    part.unlink()
            raise


def write_reconstruction(folder: Path, case: Case, best: Guess, result: AttackResult) -> None:
    """Add the scores and the findings to `result`, and write it beside the samples."""
    space, truth, spec = case.view.space, case.truth, case.view.space.spec
    found = Samples(space.settled(best.inputs.cpu()), best.targets.cpu())
    labels: Tensor = found.targets
    if spec.classes:
        result["label_counts"] = _label_counts(case, labels)
    else:
        mean, std = spec.target_scaling.affine(2)
        labels = labels * std + mean
    result["matching_loss"] = best.loss
    title = f"{result['method']}, labels {'known' if result['labels'] == 'known' else 'inferred'}"
    if truth is not None:
        add(result, assess(case, found, truth))
        if "sure" in result:
            right = {own["guess"] for own in result["each_sample"] if own["recovered"]}
            result["sure_and_recovered"] = len(right.intersection(result["sure"]))
        result["caveats"][:0] = [WEAK_BASELINE] if case.reference is None else []
        if space.is_image:
            own, blind = result["median_psnr"], result["blind_scores"]["median_psnr"]
            title += f": median {own:.1f} dB ({result['blind_guess_name']}: {blind:.1f})"
        else:
            title += f": {result['recovered']:,} recovered, and by a blind guess "
            title += f"{result['blind_scores']['recovered']:,}"
    result["findings"] = [*findings(case, result), NOT_TESTED]
    tensors = {"inputs": space.to_original_units(found.inputs), "labels": labels}
    save_tensors(folder / "reconstruction.safetensors", tensors)
    if spec.kind == "table":
        rows = with_targets(as_rows(space, found.inputs), space, labels)
        if "sure" in result:
            name, sure = "sure" + "_" * ("sure" in rows[0]), set(result["sure"])
            rows = [row | {name: int(number in sure)} for number, row in enumerate(rows)]
        write_atomically(folder / "reconstruction.csv", to_csv(rows))
    each = result.get("each_sample", [])
    draw_reconstruction(found, truth, each, case, title, folder / "reconstruction.png")
    write_json(folder / "result.json", result)


def write_text(folder: Path, case: Case, found: TextReading, result: AttackResult) -> None:
    describe_text(case, found, result)
    if found.labels is not None:
        result["label_counts"] = _label_counts(case, found.labels)
    result["findings"] = [*text_findings(case, result), NOT_TESTED]
    save_tensors(folder / "reconstruction.safetensors", found.tensors())
    write_json(folder / "result.json", result)


def _label_counts(case: Case, labels: Tensor) -> dict[str, int]:
    classes = case.view.space.spec.classes
    return {classes[k]: n for k, n in enumerate(labels.bincount().tolist()) if n}
