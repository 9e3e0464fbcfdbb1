import json

import pytest
from support import invoke

from fedsim.privacy.accounting import epsilon, least_noise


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
