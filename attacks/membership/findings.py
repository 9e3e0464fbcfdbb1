"""What membership tests and canaries showed, in plain words."""

import math

from ..canaries.experiment import is_ceiling
from ..results import TestFigures


def of_test(figures: TestFigures, source: str) -> str:
    found = (
        f"an AUC of {figures['auc']:.3f}, and finds {figures['tpr_at_1_percent']:.0%} of "
        f"{figures['members']:,} members at 1% false alarms among "
        f"{figures['non_members']:,} non-members"
    )
    if figures["auc"] > figures["chance_auc"]:
        return f"Membership leaks from {source}: the test has {found}."
    return (
        f"No leak of membership was shown in {source}: the test has {found}. Chance alone can "
        f"give up to {figures['chance_auc']:.3f}."
    )


def of_classes(by_class: dict[str, TestFigures]) -> list[str]:
    """A leak is often concentrated in a rare class, which the mean hides."""
    name, own = max(by_class.items(), key=lambda item: item[1]["auc"] - item[1]["chance_auc"])
    if own["auc"] <= own["chance_auc"]:
        return []
    return [
        f"Of {len(by_class):,} classes, membership shows most in '{name}': its "
        f"{own['members']:,} members have an AUC of {own['auc']:.3f}, where chance gives one "
        f"class up to {own['chance_auc']:.3f}."
    ]


def of_canaries(empirical: float, proven: float, confidence: float) -> str:
    shown = (
        f"Canaries show that epsilon is at least {empirical:.3g}, with {confidence:.0%} confidence"
    )
    shown += ", which is the most that they can show" * is_ceiling(empirical)
    if empirical > proven:
        return f"{shown}. That is above the proven {proven:.3g}, so the guarantee is broken."
    if proven == math.inf:
        return f"{shown}; without noise, no bound is proven."
    return f"{shown}; it is proven to be at most {proven:,.3g}."
