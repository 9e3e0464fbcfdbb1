"""A loss that explodes ends the run as diverged, and the advice names the cause."""

import json
from pathlib import Path

import pytest
from support import on_quadratic

import fedsim

PUBLISHED_INSA = {"strategy.name": "fedadmm-insa", "strategy.safeguard": False}
BYZANTINE = {"adversary.kind": "sign-flip", "adversary.clients": 3, "adversary.scale": 10}


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (on_quadratic(30, 2.2), "Lower client.lr"),
        (on_quadratic(30, 2.2) | {"strategy.name": "fedprox"}, "on its own too. Lower client.lr"),
        (on_quadratic(200, 0.05) | PUBLISHED_INSA, "leave out strategy.safeguard"),
        (on_quadratic(30, 0.1) | BYZANTINE, "the Byzantine clients"),
        (on_quadratic(2, 0.1) | {"privacy.noise_multiplier": 1e5}, "the privacy noise"),
    ],
    ids=["rate", "rate under a strategy", "strategy", "adversary", "noise"],
)
def test_a_finite_explosion_is_a_divergence_with_its_own_cause(keys, cause, run):
    with pytest.raises(fedsim.RunError, match="its test loss rose from about 1 to") as raised:
        run(keys, out="run")
    assert cause in str(raised.value)
    assert ("client.lr" in str(raised.value)) == ("client.lr" in cause)
    assert json.loads(Path("run/summary.json").read_text())["status"] == "diverged"
    with pytest.raises(fedsim.RunError, match="diverged"):
        fedsim.resume("run", quiet=True)


def test_a_loss_that_was_large_from_the_start_is_no_divergence(run):
    summary = run(on_quadratic(2, 0.01, centres=1000.0)).summary
    assert (summary["status"], summary["test_loss"]) == ("completed", pytest.approx(1e6 * 0.99**4))


def test_the_round_at_which_a_callback_stops_the_run_is_evaluated(run):
    stopped = run(on_quadratic(8, 0.1), callback=lambda metrics: metrics["round"] == 3)
    assert stopped.summary["test_loss"] == pytest.approx(0.9**6)
