import json
import math
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import (
    COMMAND,
    OWN_CLIENTS,
    QUADRATIC,
    Point,
    assert_identical,
    blobs,
    checkpoint,
    on_quadratic,
    quadratics,
    sets,
    wait_for_rounds,
    weights,
)
from torch import nn

import fedsim
from fedsim.federation.stages.privacy.accounting import epsilon

CLIP_ONLY = {"privacy.noise_multiplier": 0, "privacy.clip_norm": 0.5}
STILL = {"curvatures": 1e-300, "dimension": 20_000}


def test_a_large_client_has_no_more_influence_than_any_other(run):
    def model(first):
        data = quadratics([first] + [0.0] * 9, sizes=[91] + [1] * 9)
        return run(
            QUADRATIC | CLIP_ONLY | {"client.lr": 1}, model=Point(), data=data
        ).model.x.item()

    assert (model(0.0), model(1000.0), model(-0.2)) == pytest.approx((0, 0.5 / 10, -0.2 / 10))


def test_the_whole_step_is_clipped_as_one_vector_and_a_tied_weight_counts_once(run):
    torch.manual_seed(0)  # from some starts this rate diverges, and the step is then zero
    model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 3)).double()
    model[1].weight = model[0].weight
    keys = CLIP_ONLY | {"rounds": 1, "partition.clients": 1, "client.lr": 0.2, "client.epochs": 5}
    trained = run(keys, model=model, data=blobs()).model
    steps = [a - b for a, b in zip(trained.parameters(), model.parameters(), strict=True)]
    assert sum(step.square().sum() for step in steps).sqrt().item() == pytest.approx(0.5)


@pytest.mark.parametrize(("place", "deviation"), [("server", 1 / 4), ("client", 1 / 2)])
def test_the_noise_has_the_deviation_that_is_accounted(place, deviation, run):
    keys = {"privacy.noise_multiplier": 2, "privacy.clip_norm": 0.5, "privacy.noise_at": place}
    keys |= {"privacy.noise_seed": 0}
    x = run(on_quadratic(1, 0.1, 4, **STILL) | keys).model.x
    assert x.std().item() == pytest.approx(deviation, rel=0.02)


def test_an_empty_poisson_round_gets_the_same_noise_as_any_other(run):
    keys = {
        "server.sampling": "poisson",
        "server.clients_per_round": 1,
        "privacy.noise_multiplier": 1,
    }
    keys = on_quadratic(16, 0.1, 50, **STILL) | keys | {"privacy.noise_seed": 0}
    in_public = run({k: v for k, v in keys.items() if "privacy" not in k} | {"data.dimension": 1})
    assert {0, 1, 2} <= {row["cohort"] for row in in_public.metrics}
    result = run(keys)
    assert result.model.x.std().item() == pytest.approx(4, rel=0.02)


@pytest.mark.parametrize(
    ("keys", "accounted"),
    [
        ({"server.sampling": "poisson", "server.clients_per_round": 2}, (0.2, 2, 5)),
        ({"server.clients_per_round": 2}, (1, 2, 5)),
        ({"privacy.noise_at": "client", "server.cohorts": [[0, 1], [2], [1]]}, (1, 1, 3)),
    ],
)
def test_amplification_is_claimed_only_for_poisson_sampling_at_the_server(keys, accounted, run):
    result = run(on_quadratic(5, 0.1) | {"privacy.noise_multiplier": 2} | keys)
    assert result.summary["epsilon"] == result.metrics[-1]["epsilon"] == epsilon(*accounted, 1e-5)
    assert not result.summary["privacy"]["simulated"]
    assert "local_loss" not in result.metrics[0]


@pytest.mark.parametrize("place", ["server", "client"])
def test_a_target_epsilon_is_met_and_cannot_be_overspent_by_resuming(place, run):
    keys = {"privacy.epsilon": 3, "privacy.noise_at": place, "server.clients_per_round": 4}
    result = run(on_quadratic(6, 0.1) | keys)
    assert 2.99 < result.summary["epsilon"] <= 3
    with pytest.raises(fedsim.InputError, match="rounds first planned"):
        fedsim.resume(result.folder, overrides={"rounds": 20})


@pytest.mark.slow
def test_a_killed_private_run_resumes_to_the_same_weights_and_epsilon(run):
    keys = {"rounds": 10_000, "privacy.noise_multiplier": 0.01, "privacy.noise_at": "client"}
    keys |= {"server.clients_per_round": 5, "privacy.noise_seed": 0}
    with subprocess.Popen(
        [*COMMAND, "run", "--out=run", *sets(keys)], stderr=subprocess.DEVNULL
    ) as process:
        wait_for_rounds(process, "run", 3)
        process.send_signal(signal.SIGKILL)
    begun = Path("run/ledger.jsonl").read_text().count("\n")
    with Path("run/ledger.jsonl").open("a") as ledger:
        ledger.write('{"round": ')
    assert (
        fedsim.resume("run", stop_after=1, quiet=True).summary["epsilon"]
        == (run(keys, "demo", stop_after=begun).summary["epsilon"])
    ), "what was begun stays charged"
    resumed = fedsim.resume("run", stop_after=begun + 2, quiet=True)
    unbroken = run(keys, "demo", stop_after=begun + 2)
    assert_identical("run", unbroken.folder)
    assert resumed.summary["epsilon"] == unbroken.summary["epsilon"]
    rounds = [
        json.loads(line)["round"] for line in Path("run/ledger.jsonl").read_text().splitlines()
    ]
    assert rounds == list(range(1, begun + 3))


def test_defended_insa_keeps_its_sums_equal_to_its_clients_state(run):
    keys = on_quadratic(12, 0.1, centres=[0, 3, 9, 1]) | {"strategy.name": "fedadmm-insa"}
    keys |= CLIP_ONLY | {"privacy.noise_multiplier": 0.3, "privacy.noise_at": "client"}
    keys |= {"privacy.noise_seed": 0}
    keys |= {"server.cohorts": [[0, 1], [2, 3], [1, 2]], "client.epochs": 10, "strategy.penalty": 9}
    state = checkpoint(run(keys).folder)
    penalty = state["client/penalty"]
    numerator = (penalty * state["client/model"] - state["client/dual"]).mean(dim=0)
    torch.testing.assert_close(state["server/numerator"], numerator)
    assert state["server/denominator"].item() == pytest.approx(penalty.mean().item())
    assert penalty.max() < 9


@pytest.mark.parametrize("place", ["server", "client"])
@pytest.mark.parametrize("buffers", ["withhold", "send"])
def test_counters_and_frozen_layers_are_never_noised_and_buffers_are_withheld_or_named(
    place, buffers, run
):
    model = nn.Sequential(nn.Linear(5, 4).requires_grad_(False), nn.BatchNorm1d(4), nn.Linear(4, 3))
    keys = {"privacy.noise_multiplier": 1, "privacy.noise_at": place, "privacy.buffers": buffers}
    keys |= {"rounds": 2, "partition.clients": 3, "client.weight_decay": 0.1}
    result = run(keys, model=model, data=blobs())
    saved = weights(result.folder)
    counter, batches = saved["1.num_batches_tracked"], 6 if buffers == "send" else 2 * 32
    assert (counter.dtype, counter.shape, counter.item()) == (torch.int64, (), batches)
    assert torch.equal(saved["0.weight"], model[0].weight)
    named = "float buffers" in result.summary["privacy"]["uncovered"]
    assert saved["1.running_mean"].any()
    assert named == (buffers == "send")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"strategy.name": "fedadmm-insa"}, 'Set privacy.noise_at = "client"'),
        ({"strategy.name": "scaffold"}, "part the server's sums"),
        ({"strategy.name": "flwr:FedMedian"}, "reads single updates"),
        ({"strategy.name": "centralized"}, "no clients to protect"),
        (
            {"strategy": {"name": "scaffold", "control": "gradient"}, "privacy.noise_at": "client"},
            "gradients outside local training",
        ),
        ({"server.sampling": "poisson", "server.log_clients": True}, "secret cohorts"),
        ({"privacy.epsilon": 1}, "set either"),
        ({"privacy.variances": {"7": 2}}, "no layer '7'"),
    ],
)
def test_an_unsound_combination_is_refused_before_training(keys, message, run):
    with pytest.raises(fedsim.InputError, match=message):
        run({"privacy.noise_multiplier": 1} | keys, out="run")
    assert not Path("run").exists()


def test_anisotropic_noise_keeps_the_total_variance_and_clips_in_its_own_norm(run):
    save_file({"x": torch.tensor([1.0, 9.0]).repeat(10_000)}, "variances.safetensors")
    keys = {"privacy.variances_file": "variances.safetensors", "privacy.noise_multiplier": 1}
    keys |= {"privacy.noise_seed": 0}
    x = run(on_quadratic(1, 0.1, 1, **STILL) | keys).model.x.detach()
    assert (x[0::2].var(), x[1::2].var()) == pytest.approx((0.2, 1.8), rel=0.05)
    x = run(on_quadratic(1, 1, 1, dimension=20_000) | keys | CLIP_ONLY).model.x.detach()
    assert (x[0::2].square().sum() / 0.2 + x[1::2].square().sum() / 1.8).sqrt() == pytest.approx(
        0.5
    )


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Linear(1, 1, bias=False).double() for _ in range(2))

    def forward(self, inputs):
        return self.first(inputs[:, :1]) + self.second(inputs[:, 1:])


@pytest.mark.parametrize(
    ("variances", "bound", "exact", "exact_epsilon"),
    [
        pytest.param((1, 1), 0.505, 0.245628, 2.913940, marks=pytest.mark.slow),
        ((2 / 11, 20 / 11), 0.3025, 0.157970, 2.272055),
    ],
)
def test_the_relative_entropy_of_a_linear_drift(variances, bound, exact, exact_epsilon, run):
    """The drift -(A x - b) with A = diag(1, 4) and b shifted by (0.1, 1), for a time of 1."""
    inputs = torch.tensor([2.0, 8.0]).double().sqrt().diag()
    shifted = 2 * torch.tensor([0.1, 1.0], dtype=torch.float64) / inputs.diag()
    rounds, clip = 200, 100

    def final(targets, noise):
        data = {"train": (inputs, targets), "test": (inputs, shifted), "client": [0, 0]}
        keys = OWN_CLIENTS | {"rounds": rounds, "client.lr": 1 / rounds, "model.loss": "half-mse"}
        keys["privacy"] = {"clip_norm": clip, "noise_multiplier": noise, "risk_client": 0}
        keys["privacy"] |= {
            "risk_samples": [0, 1],
            "noise_seed": 0,
            "variances": dict(zip(("first", "second"), variances, strict=True)),
        }
        result = run(keys | {"server.evaluate_every": 0}, model=Pair().apply(_zero), data=data)
        return result.summary, np.array([p.item() for p in result.model.parameters()])

    noise = math.sqrt(1 / rounds) / clip
    (summary, here), (same, there) = final(torch.zeros(2).double(), noise), final(shifted, noise)
    assert summary["risk_relative_entropy"] == pytest.approx(bound, rel=1e-9)
    assert summary["risk_advantage"] == pytest.approx(math.sqrt(bound / 2))
    assert same["risk_relative_entropy"] == 0
    # Both runs drew the same noise, so they differ by the means of two Gaussian laws.
    covariance = np.array(variances) * -np.expm1(-2 * np.array([1, 4])) / [2, 8]
    assert ((there - here) ** 2 / covariance).sum() / 2 == pytest.approx(exact, rel=0.005)
    assert epsilon(1, (2 * exact) ** -0.5, 1, 1e-5, "pld") == pytest.approx(exact_epsilon, abs=1e-5)


def _zero(module):
    if isinstance(module, nn.Linear):
        nn.init.zeros_(module.weight)
