"""What a reconstruction showed, in plain words."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from fedsim.core.errors import abridge

from ..cases.case import Case
from ..cases.space import InputSpace
from ..results import AttackResult, Count
from .threat import counted

_CLEARLY_BETTER = 0.8  # 1 dB
_MOST_CLASSES = 12


def noun_for(space: InputSpace) -> str:
    return {"image": "image", "table": "row"}.get(space.spec.kind, "sample")


def beats_blind_guess(result: Mapping[str, Any]) -> bool:
    return bool(result["mse"] < _CLEARLY_BETTER * result["blind_scores"]["mse"])


def exceeds_chance(recovered: float, by_chance: float) -> bool:
    """By two deviations of a count whose mean is the blind guess's."""
    return recovered > by_chance + 2 * math.sqrt(by_chance)


def findings(case: Case, result: AttackResult) -> list[str]:
    samples = counted(case.view.samples, noun_for(case.view.space))
    start = f"From {case.source}, the attack"
    if case.truth is None:
        certain, sure = result.get("certainly_exact"), len(result.get("sure", []))
        proven = f" It can tell that {certain} of them are exact." if certain else ""
        proven = proven or (f" It is sure of {sure:,} of them." if sure else "")
        return [f"{start} guessed {samples}.{proven} Without the truth, nothing was scored."]
    recovered, by_chance = result["recovered"], result["blind_scores"]["recovered"]
    exact = f", {result['exact']:,} of them pixel for pixel" if result.get("exact") else ""
    whole = " whole" * (case.view.space.spec.kind == "table")
    count = f"{recovered:,} of {samples}{whole}{exact}, and a blind guess {by_chance:,}"
    if exceeds_chance(recovered, by_chance):
        verdict = [f"{start} recovered {count}.", *class_findings(result.get("by_class", {}))]
    elif beats_blind_guess(result):
        verdict = [f"{start} learnt something: it recovered {count}, but came closer than that."]
    else:
        verdict = [f"{start} did no better than a guess that ignores it: it recovered {count}."]
    if sure := len(result.get("sure", [])):
        verdict.append(
            f"It is sure of {sure:,}, and {result['sure_and_recovered']:,} of those are right."
        )
    return [*verdict, _spread(result), *label_findings(result)]


def class_findings(by_class: Mapping[str, Count]) -> list[str]:
    """The most exposed classes come first."""
    ordered = sorted(by_class.items(), key=lambda item: -item[1]["recovered"] / item[1]["samples"])
    each = (
        f"{own['recovered']:,} of {own['samples']:,} of '{name}' (blind {own['blind_recovered']:,})"
        for name, own in ordered
    )
    return [f"By class: {abridge(each, _MOST_CLASSES)}."] if len(by_class) > 1 else []


def added_by_class(each: Iterable[Mapping[str, Count]]) -> dict[str, Count]:
    totals: dict[str, Count] = {}
    for by_class in each:
        for name, own in by_class.items():
            total = totals.setdefault(name, {"samples": 0, "recovered": 0, "blind_recovered": 0})
            total["samples"] += own["samples"]
            total["recovered"] += own["recovered"]
            total["blind_recovered"] += own["blind_recovered"]
    return totals


def label_findings(result: AttackResult) -> list[str]:
    if "label_accuracy" not in result or result["labels"] == "known":
        return []
    own, prior = result["label_accuracy"], result["blind_scores"]["label_accuracy"]
    return [f"It counted {own:.0%} of the labels, where the label prior gives {prior:.0%}."]


def _spread(result: AttackResult) -> str:
    blind, name = result["blind_scores"], result["blind_guess_name"]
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
