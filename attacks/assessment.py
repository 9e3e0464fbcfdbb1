"""A reconstruction's scores beside the blind guesses', and what they show in plain words."""

from typing import Any

from torch import Tensor

from fedsim.data.samples import Samples

from .assignment import nearest
from .blind import blind_inputs, blind_labels
from .cases import Case
from .scoring import label_accuracy, score_each, score_inputs, summarise
from .table_rows import as_rows, score_columns
from .threat import counted

_RECOVERED = 0.1  # of the blind guess's squared error: 10 dB better
_CLEARLY_BETTER = 0.8  # 1 dB


def assess(case: Case, found: Samples, truth: Samples) -> dict[str, Any]:
    space, images = case.view.space, case.view.space.is_image
    guesses = blind_inputs(case, truth)
    blind = {name: score_each(guess, truth.inputs, images) for name, guess in guesses.items()}
    summaries = {name: summarise(each) for name, each in blind.items()}
    best = min(
        summaries, key=lambda n: -summaries[n]["psnr_capped"] if images else summaries[n]["mse"]
    )
    each, partners = (
        score_each(found.inputs, truth.inputs, images),
        nearest(truth.inputs, found.inputs),
    )
    apart = (found.inputs[partners] - truth.inputs).abs().flatten(1).amax(dim=1)
    exact = (apart < 0.5 / space.levels) & images
    samples = [
        {"guess": partner, **own, **{f"blind_{name}": value for name, value in other.items()}}
        | {"recovered": is_exact or own["mse"] < _RECOVERED * other["mse"]}
        | ({"exact": is_exact} if images else {})
        for partner, is_exact, own, other in zip(
            partners.tolist(), exact.tolist(), each, blind[best], strict=True
        )
    ]
    result: dict[str, Any] = summarise(each) | {
        "recovered": sum(sample["recovered"] for sample in samples),
        **({"exact": int(exact.sum())} if images else {}),
        "blind_scores": dict(summaries[best]),
        "blind_guess": score_inputs(guesses[best], truth.inputs, images),
        "blind_guess_name": best,
        "blind_guesses": summaries,
    }
    if space.spec.classes:
        result["label_accuracy"] = label_accuracy(found.targets, truth.targets)
        result["blind_scores"]["label_accuracy"] = label_accuracy(blind_labels(case), truth.targets)
    if space.spec.kind == "table":

        def rows(inputs: Tensor) -> list[dict[str, Any]]:
            return as_rows(space, inputs[nearest(truth.inputs, inputs)])

        others = [rows(guess) for guess in guesses.values()]
        result["columns"] = score_columns(rows(found.inputs), others, as_rows(space, truth.inputs))
    return result | {"each_sample": samples}


def beats_blind_guess(result: dict[str, Any]) -> bool:
    return bool(result["mse"] < _CLEARLY_BETTER * result["blind_scores"]["mse"])


def findings(case: Case, result: dict[str, Any]) -> list[str]:
    noun = {"image": "image", "table": "row"}.get(case.view.space.spec.kind, "sample")
    samples, start = counted(case.view.samples, noun), f"From {case.source}, the attack"
    if case.truth is None:
        certain = result.get("certainly_exact")
        proven = f" It can tell that {certain} of them are exact." if certain else ""
        return [f"{start} guessed {samples}.{proven} Without the truth, nothing was scored."]
    blind, name = result["blind_scores"], result["blind_guess_name"]
    if result["recovered"]:
        exact = f", {result['exact']:,} of them pixel for pixel" if result.get("exact") else ""
        verdict = f"{start} recovered {result['recovered']:,} of {samples}{exact}."
    elif beats_blind_guess(result):
        verdict = f"{start} learnt something of {samples}, but recovered none."
    else:
        verdict = f"{start} did no better on {samples} than a guess that ignores the update."
    return [verdict, _spread(result, blind, name), *label_findings(result)]


def label_findings(result: dict[str, Any]) -> list[str]:
    if "label_accuracy" not in result or result["labels"] == "known":
        return []
    own, prior = (scores["label_accuracy"] for scores in (result, result["blind_scores"]))
    return [f"It counted {own:.0%} of the labels, where the label prior gives {prior:.0%}."]


def _spread(result: dict[str, Any], blind: dict[str, float], name: str) -> str:
    if "psnr" in result:
        return (
            f"The best image has {result['best_psnr']:.1f} dB and the median "
            f"{result['median_psnr']:.1f}; the best blind guess, {name}, has a median of "
            f"{blind['median_psnr']:.1f}."
        )
    return (
        f"The least squared error is {result['best_mse']:.2g} and the median "
        f"{result['median_mse']:.2g}; the best blind guess, {name}, has a median of "
        f"{blind['median_mse']:.2g}."
    )
