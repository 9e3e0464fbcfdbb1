"""Every method at its defaults, for 500 rounds and under each stage, is held to FedAvg there."""

import inspect
import itertools

import pytest
from long_runs import PROBLEMS, STAGES, summary_of

import fedsim
from fedsim.experiments.scenario.sections import STRATEGY

NAMES = sorted(STRATEGY.names())
LIMITS = {
    "easgd": {("skewed-tenth", "dp-sgd")},
    "fedasync": {"ill-conditioned", "one-step", "momentum"}
    | {("separable", "dp-sgd"), ("skewed-tenth", "dp-sgd")},
    "fedavgm": {"skewed-tenth", "adam"},
    "isgd": {"skewed-tenth"},
    "langevin-nonreversible": PROBLEMS.keys() - {"separable", "batch-norm"},
    "langevin-preconditioned": PROBLEMS.keys() - {"separable", "batch-norm"},
    "local-only": set(PROBLEMS),
}
"""Where a method may end further away. It must not diverge there, and its docstring says why."""
MAY_DIVERGE = {
    ("fedavgm", "ill-conditioned", "top-k"),
    ("fedyogi", "ill-conditioned", "top-k"),
}
"""Top-k sends one of this problem's nine values."""
REFUSED = {
    *itertools.product(["ffa-lora", "langevin-ensemble"], PROBLEMS),
    *itertools.product(["fedadmm-cohort", "fednova", "scaffold"], ["adam"]),
}

QUICK_PROBLEMS = ["separable", "ill-conditioned", "skewed-tenth"]
ONCE_WRONG = [
    ("fedadmm-insa", "separable", "bare"),
    ("feddyn", "separable", "bare"),
    ("scaffold", "ill-conditioned", "quantize"),
]
STAGED = list(itertools.product(NAMES, QUICK_PROBLEMS, STAGES))
ALL = dict.fromkeys([*itertools.product(NAMES, PROBLEMS, ["bare"]), *STAGED])


def limit_of(name):
    return inspect.getdoc(STRATEGY.resolve(name)).partition("Limit:")[2]


@pytest.mark.parametrize(
    ("name", "problem", "stage"),
    [pytest.param(*case, marks=[] if case in ONCE_WRONG else pytest.mark.slow) for case in ALL],
)
def test_a_method_ends_near_fedavg_or_is_refused_or_says_why_not(name, problem, stage):
    if (name, problem, stage) in MAY_DIVERGE:
        assert stage in limit_of(name)
        return
    try:
        found = summary_of(name, problem, stage)
    except fedsim.InputError:
        if stage == "bare" and (name, problem) not in REFUSED:
            raise
        return
    assert found["status"] == "completed"
    if {problem, (problem, stage)} & LIMITS.get(name, set()):
        assert limit_of(name)
        return
    reference = summary_of("fedavg", problem, stage)
    split = "test" if "test_loss" in found else "train"  # without a model for the server to test
    if "test_accuracy" in reference:
        assert found[f"{split}_accuracy"] >= reference["test_accuracy"] - 0.05
        assert found[f"{split}_loss"] <= 1.6 * reference["test_loss"] + 0.1
    else:
        assert found[f"{split}_loss"] <= 1.1 * reference["test_loss"]
