import pytest
import torch
from fedsim.attacks import attack
from fedsim.attacks.cases.recorded import RecordedRun
from fedsim.attacks.span.features import recover_features
from fedsim.attacks.span.row_space import row_spaces
from fedsim.attacks.span.sparse_vectors import sparsest_basis
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

RECORD = {"partition.clients": 4, "rounds": 3, "client.batch_size": 4}
RECORD["record"] = {"rounds": [3], "clients": [0], "truth": True}


def spans_of(case):
    return row_spaces(case.views, torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "keys", [{"client.momentum": 0.5, "client.weight_decay": 0.01}, {"strategy.name": "fedadmm"}]
)
def test_the_first_layers_rows_span_the_samples_and_nothing_else(keys, run):
    folder = run(RECORD | keys | {"data.train_size": 40, "client.epochs": 3}).folder
    case = RecordedRun(folder, {}).case(3, 0)
    span = spans_of(case)[0]

    def distances(samples):
        rows = span.patches(case.view.space.to_model(samples.inputs).flatten(1)).double()
        return (rows - rows @ span.basis.T @ span.basis).norm(dim=1)

    assert distances(case.truth).max() < 0.01 < 1 < distances(case.reference.samples).min()


def test_noise_hides_the_span(run):
    noise = {"privacy.noise_at": "client", "privacy.noise_multiplier": 0.1, "privacy.noise_seed": 0}
    case = RecordedRun(run(RECORD | noise | {"data.train_size": 40}).folder, {}).case(3, 0)
    assert not [span for span in spans_of(case) if span.is_checked]


@settings(max_examples=10)
@given(st.integers(0, 10**6), st.integers(2, 8))
def test_sparse_vectors_are_unmixed(seed, count):
    generator = torch.Generator().manual_seed(seed)
    vectors = torch.randn(count, 300, generator=generator).double().relu()
    basis = torch.linalg.qr(vectors.T)[0].T
    found = functional.normalize(sparsest_basis(basis, generator) @ basis)
    assert (functional.normalize(vectors) @ found.T).amax(dim=1).min() > 0.9999
    assert sparsest_basis(torch.randn(count, 300, generator=generator).double(), generator) is None


@pytest.mark.parametrize("strategy", ["fedavg", "fedadmm-insa"])
def test_a_trained_mlp_gives_images_away_exactly_and_the_attacker_can_tell(strategy, run):
    keys = {"data.train_size": 40, "strategy.name": strategy}
    torch.manual_seed(0)
    images = (300 * torch.randn(60, 1, 16, 16)).clamp(0, 255).to(torch.uint8)  # half are black
    folder = run(RECORD | keys, data=(images, torch.arange(60) % 4)).folder
    result = attack(folder, options={"iterations": 100}, quiet=True)
    assert result["approach"] == "the first layer's span"
    assert result["exact"] == result["certainly_exact"] == 10


def hidden_dense():
    layers = nn.Conv2d(1, 6, 3), nn.ReLU(), nn.Flatten(), nn.Linear(216, 40), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(40, 10)), 3, 3


def hidden_convolution():
    layers = (
        nn.Conv2d(1, 12, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(12, 96, 3, 1, 1),
        nn.BatchNorm2d(96),
    )
    return nn.Sequential(*layers, nn.ReLU(), nn.Flatten(), nn.Linear(6144, 10)), 2, 1


@pytest.mark.parametrize("build", [hidden_dense, hidden_convolution])
def test_a_hidden_layers_inputs_are_those_of_a_plain_forward_pass(build, run):
    torch.manual_seed(0)
    model, depth, samples = build()
    keys = {"data.train_size": 4 * samples, "rounds": 1, "record.rounds": [1]}
    folder = run(RECORD | keys, model=model).folder
    case = RecordedRun(folder, {"model": model}).case(1, 0)
    features = recover_features(case.view, spans_of(case), torch.Generator().manual_seed(0))
    true = model[:depth](case.view.space.to_model(case.truth.inputs)).flatten(1)
    cosines = functional.normalize(true) @ functional.normalize(features.values).T
    assert cosines.amax(dim=1).min() > 0.99
    result = attack(folder, model=model, options={"iterations": 400}, quiet=True)
    assert (result["recovered"], result["label_accuracy"]) == (samples, 1)


def test_convergence_goes_on_past_a_fixed_count(run):
    folder = run(RECORD | {"data.train_size": 16}).folder
    fixed, open_ended = (
        attack(folder, options={"iterations": 40, "use_span": False} | more, quiet=True)
        for more in ({}, {"converge": True})
    )
    assert open_ended["evaluations"] > fixed["evaluations"]
    assert open_ended["psnr"] > fixed["psnr"] + 1
