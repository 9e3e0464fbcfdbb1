import json
import logging

import dp_accounting
import numpy as np
import pytest
from support import invoke

from fedsim.federation.stages.privacy import loss_distributions
from fedsim.federation.stages.privacy.accounting import epsilon, least_noise


def printed(*arguments):
    return json.loads(invoke("epsilon", "--json", *arguments).stdout)["epsilon"]


@pytest.mark.parametrize(
    ("rate", "noise", "steps", "rdp", "tight"),
    [
        (0.04, 1.5, 2250, 7.3291, pytest.approx(6.77, abs=0.02)),
        (0.01, 4, 10_000, 1.0355, None),
        (1, 1, 1, 4.7285, pytest.approx(4.377178, abs=1e-6)),
        (1, 5, 100, 10.7255, pytest.approx(9.997256, abs=1e-6)),
    ],
)
def test_published_epsilons(rate, noise, steps, rdp, tight):
    arguments = f"--rate={rate}", f"--noise={noise}", f"--steps={steps}", "--delta=1e-5"
    # dp-accounting bounds fractional orders from above, which adds 2e-4 to the first.
    assert rdp - 1e-4 < printed(*arguments) < rdp + 3e-4
    assert tight is None or printed(*arguments, "--tight") == tight


def test_edge_cases():
    assert printed("--rate=0.5", "--noise=0", "--steps=1") is None
    assert printed("--rate=0.5", "--noise=1", "--steps=0") == 0
    for bad in ("--delta=0", "--delta=1", "--rate=2", "--noise=nan"):
        arguments = ["epsilon", "--rate=1", "--noise=1", "--steps=1", bad]
        assert invoke(*arguments).exit_code == 2


@pytest.mark.parametrize(("target", "accountant"), [(10.7256, "rdp"), (9.9973, "pld")])
def test_calibration_inverts_the_published_values(target, accountant):
    noise = least_noise(target, 1, 100, 1e-5, accountant)
    assert noise == pytest.approx(5, abs=2e-3)
    assert epsilon(1, noise, 100, 1e-5, accountant) <= target


@pytest.mark.parametrize("seed", range(6))
def test_tight_epsilon_is_dp_accountings_on_the_same_grid_and_no_less_on_a_coarser(seed):
    random = np.random.default_rng(seed)
    rate, noise = 10 ** random.uniform(-1.5, -0.05), random.uniform(0.8, 3)
    steps, delta = int(10 ** random.uniform(0, 2.5)), 10 ** random.uniform(-8, -3)
    event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=2e-3)
    theirs = accountant.compose(event, steps).get_epsilon(delta)
    ours = loss_distributions.epsilon(rate, noise, steps, delta, 2e-3)
    assert ours == pytest.approx(theirs, rel=1e-6)
    finest = loss_distributions.epsilon(rate, noise, steps, delta, loss_distributions.FINEST)
    assert finest - 1e-7 <= epsilon(rate, noise, steps, delta, "pld") <= finest * 1.002


def test_tight_calibration_gives_the_noise_that_stored_runs_began_with():
    assert least_noise(1, 0.01, 1000, 1e-5, "pld") == 1.415


def test_a_delta_below_the_rounding_errors_gets_the_renyi_bound():
    assert epsilon(0.1, 1, 100, 1e-20, "pld") == epsilon(0.1, 1, 100, 1e-20) < 100


def test_accounting_leaves_the_root_logger_alone(monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    epsilon(0.1, 0.987, 10, 1e-5)  # some orders do not converge here, and the library warns
    assert logging.root.handlers == []
