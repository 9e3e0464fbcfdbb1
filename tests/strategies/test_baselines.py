import math

import pytest
import torch
from support import QUADRATIC, Point, assert_agree, checkpoint, on_quadratic, own_points, quadratics

from fedsim import InputError
from fedsim.experiments.scenario.sections import STRATEGY

UNLIKE = {"curvatures": [1, 2, 3, 4], "centres": [0, 1, 2, 3], "dimension": 1}


def path(result):
    return [row["position"][0] for row in result.metrics]


def test_the_proximal_gradient_is_mu_times_the_offset(run):
    class Displaced(STRATEGY.resolve("fedprox")):
        def train(self, cohort, z):
            descend = cohort.descend
            cohort.descend = lambda start, pull: descend(start + z.new_tensor([3, 4]), pull)
            return super().train(cohort, z)

    result = run(on_quadratic(1, 0.25, 1, curvatures=1e-300), strategy=Displaced(mu=1))
    assert ((torch.tensor([3, 4]) - result.model.x) / 0.25).tolist() == [3, 4]


def test_fedprox_solves_its_proximal_problem_and_without_mu_is_fedavg(run):
    keys = on_quadratic(1, 0.2, 1) | {"strategy.name": "fedprox", "client.epochs": 50}
    assert run(keys | {"strategy.mu": 3}).model.x.tolist() == pytest.approx([0.25, 0.25])
    plain, proximal = (
        run({"rounds": 2}),
        run({"rounds": 2, "strategy.name": "fedprox", "strategy.mu": 0}),
    )
    assert_agree(plain.folder, proximal.folder, 0)


@pytest.mark.parametrize("name", ["fedavgm", "fedadam", "fedyogi"])
def test_server_optimisers_equal_their_papers_rules(name, run):
    z, m, v, expected = 0, 0, 1e-6, []
    for _ in range(3):
        delta = 0.1 * (1 - z)
        if name == "fedavgm":
            m = 0.9 * m + delta
            z += m
        else:
            m = 0.9 * m + 0.1 * delta
            yogi = v - 0.01 * delta**2 * math.copysign(1, v - delta**2)
            v = 0.99 * v + 0.01 * delta**2 if name == "fedadam" else yogi
            z += 0.01 * m / (math.sqrt(v) + 1e-3)
        expected.append(z)
    keys = on_quadratic(3, 0.1, dimension=1) | {"strategy.name": name, "server.evaluate_every": 1}
    assert path(run(keys)) == pytest.approx(expected, rel=1e-12)


def test_with_bias_correction_fedadam_is_adam(run):
    z = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    adam = torch.optim.Adam([z], lr=0.01, betas=(0.9, 0.99), eps=1e-3)
    for _ in range(5):
        z.grad = 0.1 * (z.detach() - 1)
        adam.step()
    keys = on_quadratic(5, 0.1, dimension=1) | {"strategy.bias_correction": True}
    assert run(keys | {"strategy.name": "fedadam"}).model.x.item() == pytest.approx(
        z.item(), rel=1e-12
    )


@pytest.mark.parametrize("control", ["steps", "gradient"])
def test_two_of_ten_controls_move_the_servers_by_a_fifth(control, run):
    keys = on_quadratic(1, 0.1, 10, centres=-1, dimension=1) | {"server.clients_per_round": 2}
    folder = run(keys | {"strategy.name": "scaffold", "strategy.control": control}).folder
    state = checkpoint(folder)
    assert state["client/control"].flatten().tolist() == pytest.approx([1, 1])
    assert state["server/control"].item() == pytest.approx(0.2)


@pytest.mark.parametrize("local", [{}, {"client.momentum": 0.5}])
def test_scaffold_removes_the_drift_that_biases_fedavg(local, run):
    keys = on_quadratic(60, 0.05, **UNLIKE) | {"client.epochs": 10} | local
    assert abs(run(keys).model.x.item() - 2) > 0.1
    assert run(keys | {"strategy.name": "scaffold"}).model.x.item() == pytest.approx(2, abs=1e-9)


def test_scaffold_refuses_to_read_gradients_off_adams_steps(run):
    with pytest.raises(InputError, match="sums of gradients"):
        run({"strategy.name": "scaffold", "client.optimizer": "adam"})


@pytest.mark.parametrize("local", [{"client.momentum": 0.9}, {"client.clip_norm": 0.3}], ids=str)
def test_scaffold_reads_its_controls_off_the_steps_of_any_sgd(local, run):
    keys = {"strategy.name": "scaffold", "rounds": 3, "partition.kind": "dirichlet"} | local
    assert_agree(run(keys).folder, run(keys | {"strategy.control": "steps"}).folder, 0)


def test_centralized_training_ignores_the_partition_and_the_cohort(run):
    keys = {"strategy.name": "centralized", "rounds": 2}
    skewed = run(keys | {"partition.kind": "shards", "server.clients_per_round": 3})
    assert_agree(skewed.folder, run({"rounds": 2, "partition.clients": 1}).folder, 0)


def test_local_only_clients_find_their_own_optima_and_are_scored_by_them(run):
    result = run(on_quadratic(200, 0.2, **UNLIKE) | {"strategy.name": "local-only"})
    assert own_points(result)[:, 0].tolist() == pytest.approx([0, 1, 2, 3])
    losses = [sum(h * (x - h + 1) ** 2 / 8 for h in (1, 2, 3, 4)) for x in range(4)]
    assert result.summary["test_loss"] == pytest.approx(sum(losses) / 4)


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n in STRATEGY.names() if n != "langevin-ensemble"])
def test_every_method_learns_the_digits_with_its_defaults(name, run):
    keys = {"strategy.name": name, "server.evaluate_every": 0}
    keys |= {"rounds": 300} if name == "fedasync" else {}  # whose round is one client's update
    keys |= {"model.lora": {"rank": 32, "alpha": 128}} if name == "ffa-lora" else {}
    is_personal = name in ("fedper", "fedrep", "ifca")
    summary = run(keys | {"partition.test_fraction": 0.2 * is_personal}).summary
    assert summary["personal_accuracy" if is_personal else "test_accuracy"] > 0.8


def test_scaffolds_control_from_steps_with_momentum_is_a_weighted_mean_of_the_gradients(run):
    u, velocity, gradients = 0, 0, []
    for _ in range(3):
        gradients.append(u - 2)
        velocity = 0.9 * velocity + gradients[-1]
        u -= 0.1 * velocity
    keys = QUADRATIC | {"strategy.name": "scaffold", "strategy.control": "steps"}
    keys |= {"client.momentum": 0.9, "client.epochs": 3, "client.lr": 0.1}
    state = checkpoint(run(keys, model=Point(), data=quadratics([2])).folder)
    wanted = (2.71 * gradients[0] + 1.9 * gradients[1] + gradients[2]) / 5.61
    assert state["client/control"].item() == pytest.approx(wanted)


def test_under_nesterov_momentum_scaffolds_control_is_a_gradient_that_hardly_changes(run):
    keys = QUADRATIC | {"strategy.name": "scaffold", "client.epochs": 5, "client.lr": 1e-9}
    keys |= {"client.momentum": 0.9, "client.nesterov": True}
    state = checkpoint(run(keys, model=Point(), data=quadratics([2])).folder)
    assert state["client/control"].item() == pytest.approx(-2)
