import json
import logging

import dp_accounting
import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.stats import norm
from support import invoke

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


@pytest.mark.parametrize(
    ("rate", "noise", "steps", "delta"),
    [(0.1, 1, 1, 1e-5), (0.5, 3, 77, 1e-8), (0.01, 10, 1000, 1e-5), (0.02, 2, 4097, 1e-3)],
)
def test_tight_epsilon_is_that_of_the_librarys_accountant(rate, noise, steps, delta):
    event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
    finest = dp_accounting.pld.PLDAccountant().compose(event, steps).get_epsilon(delta)
    assert finest - 1e-6 <= epsilon(rate, noise, steps, delta, "pld") <= finest * 1.002


@pytest.mark.parametrize(("noise", "steps"), [(1, 1), (5, 100), (40, 4099), (1, 1160), (1, 3000)])
def test_tight_epsilon_bounds_the_closed_form_where_nearly_all_are_sampled(noise, steps):
    """Balle and Wang (2018), theorem 8. The last two epsilons are too large for exp()."""
    shift = steps**0.5 / noise

    def delta_at(loss):
        below = np.exp(loss + norm.logcdf(-shift / 2 - loss / shift))
        return norm.cdf(shift / 2 - loss / shift) - below

    exact = brentq(lambda loss: delta_at(loss) - 1e-5, 0, 1e4)
    assert exact <= epsilon(1 - 1e-9, noise, steps, 1e-5, "pld") <= exact * 1.002


@pytest.mark.parametrize("target", [0.1, 1, 50])
def test_tight_calibration_gives_the_least_noise_to_four_digits(target):
    noise = least_noise(target, 0.05, 200, 1e-5, "pld")
    enough, too_little = (epsilon(0.05, n, 200, 1e-5, "pld") for n in (noise, noise * 0.999))
    assert enough <= target < too_little


def test_a_delta_below_the_rounding_errors_gets_the_renyi_bound():
    assert epsilon(0.1, 1, 100, 1e-20, "pld") == epsilon(0.1, 1, 100, 1e-20) < 100


def test_accounting_leaves_the_root_logger_alone(monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    epsilon(0.1, 0.987, 10, 1e-5)  # some orders do not converge here, and the library warns
    assert logging.root.handlers == []
