"""A reconstruction's scores, beside those of the guesses that ignore the update."""

from typing import Any, cast

from torch import Tensor

from fedsim.data.samples import Samples

from ..cases.case import Case
from ..cases.space import InputSpace
from ..cases.whole_rows import RowMeasure
from ..optimisation.assignment import nearest
from ..results import Assessment, Count
from .blind import blind_inputs, blind_labels
from .scoring import Scores, label_accuracy, score_each, score_inputs, summarise
from .table_rows import as_rows, score_columns

RECOVERED = 0.1  # of the blind guess's squared error: 10 dB better


def assess(case: Case, found: Samples, truth: Samples) -> Assessment:
    space, images = case.view.space, case.view.space.is_image
    guesses = blind_inputs(case, truth)
    blind = {name: score_each(guess, truth.inputs, images) for name, guess in guesses.items()}
    summaries = {name: summarise(each) for name, each in blind.items()}
    best = min(
        summaries, key=lambda n: -summaries[n]["psnr_capped"] if images else summaries[n]["mse"]
    )
    each = score_each(found.inputs, truth.inputs, images)
    partners, recovered, exact = _matches(case, found.inputs, truth.inputs, blind[best])
    by_chance = max(
        (_matches(case, guess, truth.inputs, blind[best])[1] for guess in guesses.values()),
        key=Tensor.count_nonzero,
    )
    result = cast(Assessment, summarise(each))
    result["recovered"] = int(recovered.sum())
    result["blind_scores"] = summaries[best] | {"recovered": int(by_chance.sum())}
    result["blind_guess"] = score_inputs(guesses[best], truth.inputs, images)
    result["blind_guess_name"], result["blind_guesses"] = best, summaries
    if images:
        result["exact"] = int(exact.sum())
    if space.has_classes:
        result["label_accuracy"] = label_accuracy(found.targets, truth.targets)
        result["blind_scores"]["label_accuracy"] = label_accuracy(blind_labels(case), truth.targets)
        result["by_class"] = counts_by_class(space, truth.targets, recovered, by_chance)
    if space.spec.kind == "table":

        def rows(inputs: Tensor) -> list[dict[str, Any]]:
            return as_rows(space, inputs[nearest(truth.inputs, inputs)])

        others = [rows(guess) for guess in guesses.values()]
        result["columns"] = score_columns(rows(found.inputs), others, as_rows(space, truth.inputs))
    result["each_sample"] = [
        {"guess": int(partners[n]), **own, **{f"blind_{name}": v for name, v in other.items()}}
        | {"recovered": bool(recovered[n])}
        | ({"exact": bool(exact[n])} if images else {})
        for n, (own, other) in enumerate(zip(each, blind[best], strict=True))
    ]
    return result


def counts_by_class(
    space: InputSpace, labels: Tensor, recovered: Tensor, by_chance: Tensor
) -> dict[str, Count]:
    return {
        space.spec.classes[label]: {
            "samples": int((own := labels == label).sum()),
            "recovered": int(recovered[own].sum()),
            "blind_recovered": int(by_chance[own].sum()),
        }
        for label in labels.unique().tolist()
    }


def _matches(
    case: Case, guesses: Tensor, truth: Tensor, blind: list[Scores]
) -> tuple[Tensor, Tensor, Tensor]:
    """For each true sample: its guess, whether that recovers it, and whether exactly."""
    space = case.view.space
    if space.spec.kind == "table":
        partners, is_whole = RowMeasure.of(space, case.public).paired(truth, guesses)
        return partners, is_whole, is_whole
    partners = nearest(truth, guesses)
    errors = (guesses[partners] - truth).flatten(1)
    exact = (errors.abs().amax(dim=1) < 0.5 / space.levels) & space.is_image
    limits = RECOVERED * errors.new_tensor([scores["mse"] for scores in blind])
    return partners, exact | (errors.square().mean(dim=1) < limits), exact
