import math

import pytest
import torch
from fedsim.attacks import infer_membership
from fedsim.attacks.canaries.bound import epsilon_lower_bound
from fedsim.attacks.canaries.experiment import empirical_epsilon

from fedsim.experiments.run_folder import RunFolder
from fedsim.training.noise import SeededNoise

SMALL = {"rounds": 2, "data.train_size": 200, "partition.clients": 4, "privacy.epsilon": 3}
SMALL |= {"privacy.noise_seed": 0}
MECHANISMS = {
    "client": {"privacy.noise_at": "client"},
    "server": {"server.clients_per_round": 2, "server.sampling": "poisson", "rounds": 5},
    "sample": {"privacy.unit": "sample"},
}


def test_perfect_separation_has_a_closed_form():
    edge = 0.005 ** (1 / 1000)
    bound = epsilon_lower_bound(torch.ones(1000), torch.zeros(1000), delta=0.01)
    assert bound == pytest.approx(math.log((edge - 0.01) / (1 - edge)))


def test_on_the_laplace_mechanism_the_bound_is_close_and_seldom_too_high():
    torch.manual_seed(0)
    noise = torch.distributions.Laplace(0, 1).sample((200, 2, 1000))
    bounds = torch.tensor([epsilon_lower_bound(a + 1, b, delta=0) for a, b in noise])
    assert (bounds > 1).float().mean() < 0.05
    assert bounds.median() > 0.7


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=pytest.mark.slow if k == "server" else ()) for k in MECHANISMS]
)
def test_a_sound_mechanism_stays_below_its_epsilon_and_a_broken_one_is_exposed(
    kind, run, monkeypatch
):
    result = run(SMALL | MECHANISMS[kind] | {"record": {"most_clients": 1, "truth": True}})
    assert 0.2 < empirical_epsilon(RunFolder(result.folder), 0) < result.summary["epsilon"] <= 3
    sound = SeededNoise.normal
    monkeypatch.setattr(SeededNoise, "normal", lambda *arguments: sound(*arguments) / 10)
    broken = infer_membership(result.folder, quiet=True)
    assert broken["empirical_epsilon"] > broken["epsilon"] == result.summary["epsilon"]
    assert "the guarantee is broken" in " ".join(broken["findings"])
