import copy
import itertools

import numpy as np
import pytest
import torch
from fedsim.attacks.assessment.scoring import label_accuracy, score_inputs
from fedsim.attacks.cases.recorded import RecordedRun
from fedsim.attacks.client.labels import infer_labels
from fedsim.attacks.client.layers import AttackedLayer
from fedsim.attacks.client.simulation import ReplayedTraining, gradient_at, weights_along
from fedsim.attacks.client.soft_gates import SoftGates
from fedsim.attacks.optimisation.distances import cosine, relative_squared
from fedsim.attacks.optimisation.layer_weights import Weighting
from torch import nn


def network(*middle, bias=True):
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 4, 3), *middle, nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(36, 10, bias)).double()


@pytest.fixture
def case(run):
    def case(keys, model=None, samples=4, round=1):
        model = model or network()
        keys = {"rounds": round, "data.train_size": 2 * samples, "partition.clients": 2} | keys
        keys["record"] = {"rounds": [round], "clients": [0], "truth": True}
        return RecordedRun(run(keys, model=model).folder, {"model": model}).case(round, 0)

    return case


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"client.epochs": 3, "client.momentum": 0.5, "client.weight_decay": 0.1},
        {"client.epochs": 3, "client.momentum": 0.5, "client.nesterov": True},
        {"client.epochs": 3, "client.clip_norm": 0.1, "strategy.name": "fedprox", "strategy.mu": 2},
        {"client.epochs": 3, "strategy.name": "fedadmm-insa"},
        {"client.epochs": 2, "strategy.name": "scaffold"},
        {"client.epochs": 2, "strategy.name": "isgd"},
    ],
)
def test_the_true_batch_replays_the_recorded_update_and_leaves_the_buffers(keys, case):
    found = case(keys, network(nn.BatchNorm2d(4)), round=3)
    buffers = copy.deepcopy([*found.view.buffers, *found.view.model.module.buffers()])
    replay = ReplayedTraining(found.view)
    assert relative_squared(replay(*found.truth.tensors), replay.target) < 1e-20
    torch.testing.assert_close([*found.view.buffers, *found.view.model.module.buffers()], buffers)


def test_with_several_batches_the_replay_is_exact_in_one_order_only(case):
    found = case({"client.batch_size": 1}, samples=3)
    replay = ReplayedTraining(found.view)
    distances = sorted(
        relative_squared(replay(*found.truth[np.array(order)].tensors), replay.target).item()
        for order in itertools.permutations(range(3))
    )
    assert distances[0] < 1e-20 < 1e-6 < distances[1]


def test_several_epochs_of_several_batches_are_matched_to_one_epochs_share(case):
    found = case({"client.batch_size": 2, "client.epochs": 3, "client.lr": 1e-5})
    replay = ReplayedTraining(found.view)
    torch.testing.assert_close(replay.target, found.view.split(found.view.update / 3))
    assert relative_squared(replay(*found.truth.tensors), replay.target) < 1e-4


@pytest.mark.parametrize("nesterov", [False, True])
def test_the_mean_gradient_is_freed_of_momentum_decay_and_the_dual(nesterov, case):
    keys = {"strategy.name": "fedadmm", "strategy.penalty": 2e4, "client.lr": 1e-5}
    keys |= {"client.nesterov": nesterov}
    found = case(
        keys | {"client.epochs": 5, "client.momentum": 0.5, "client.weight_decay": 1}, round=2
    )
    view = found.view
    true = gradient_at(view, weights_along(view, 0), *found.truth.tensors)
    assert relative_squared(view.split(view.mean_gradient), true) < 1e-5
    assert cosine(view.split(-view.update), true) > 0.01


def test_soft_gates_change_no_gradient_but_only_its_derivative(case):
    found = case({})
    weights, guess = weights_along(found.view, 0), found.truth.inputs.clone().requires_grad_()
    hard, soft = (
        gradient_at(found.view, weights, guess, found.truth.targets, gates)
        for gates in (None, SoftGates(0.5))
    )
    torch.testing.assert_close(soft, hard)
    slopes = [torch.autograd.grad(g[0].square().sum(), guess)[0] for g in (hard, soft)]
    assert not torch.allclose(*slopes)


@pytest.mark.parametrize(
    ("keys", "bias"),
    [({}, True), ({"client.epochs": 3}, True), ({"strategy.name": "fedadmm"}, True), ({}, False)],
)
def test_label_counts_are_read_from_multi_step_updates(keys, bias, case):
    found = case(
        {"client.lr": 0.005, "client.batch_size": 5} | keys, network(bias=bias), 20, round=2
    )
    space = found.view.space
    labels = infer_labels(
        found.views, space.to_model(space.synthetic_inputs(64, torch.Generator().manual_seed(0)))
    )
    assert len(labels) == 20
    assert label_accuracy(labels, found.truth.targets) >= 0.9


def test_awas_weights_rise_with_depth_and_enhance_the_worst_layers():
    modules = [
        nn.Conv2d(1, 1, 1),
        nn.BatchNorm2d(1),
        nn.Conv2d(1, 1, 1),
        nn.Conv2d(1, 1, 1),
        nn.Linear(1, 1),
    ]
    weighting = Weighting(q_cv=5, q_bn=7, q_fc=9, q_en=100, p_mean=0.4, p_var=0.4)
    ramp = weighting.ramp([AttackedLayer(module, {}) for module in modules])
    assert ramp.tolist() == [1, 7, 3, 5, 9]
    target = [torch.tensor([1.0, 3.0])] * 4 + [torch.tensor([-1.0, 1.0])]
    wrong_in_both, wrong_mean, wrong_variance = [4.0, 9.0], [6.0, 8.0], [-1.0, 5.0]
    found = [
        torch.tensor(v)
        for v in (wrong_mean, wrong_in_both, wrong_variance, [1.0, 3.0], [-1.0, 1.0])
    ]
    assert weighting.enhance(ramp, found, target).tolist() == [1, 100, 3, 5, 9]


def test_images_are_scored_in_0_to_1_after_optimal_pairing(case):
    found = case({})
    truth = found.truth.inputs
    assert (truth.min().item(), truth.max().item()) == pytest.approx((0, 1))
    torch.testing.assert_close(truth * 16, (truth * 16).round())
    assert score_inputs(truth.flip(0), truth, True) == {"psnr": 100, "ssim": 1, "mse": 0}
    shifted = score_inputs(truth.roll(1, 0) + 0.1, truth, True)
    assert (shifted["psnr"], shifted["mse"]) == pytest.approx((20, 0.01))
    assert label_accuracy(torch.tensor([1, 1, 2, 3]), torch.tensor([3, 1, 2, 2])) == 0.75
