"""Captured graphs against the plain loop, on networks and shapes that nobody chose."""

from functools import partial

import pytest
import torch
from captured import ACTIVATIONS, CPU, OPTIMISERS, TARGETS, compiled, fused, model_of, results
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from fedsim.data.samples import Samples
from fedsim.training.backends.loop.backend import LoopBackend
from fedsim.training.settings import ClientSettings
from fedsim.training.tasks import Classification, Regression

BACKENDS = {name: partial(compiled, target=target) for name, target in TARGETS.items()}
BACKENDS["fused"] = fused


def assert_as_in_the_loop(backend, module, task, samples, sizes, options):
    model, options = model_of(module, task, samples), ClientSettings(**{"lr": 0.01} | options)
    start, _ = model.read()
    found = results(BACKENDS[backend](model, samples, options), samples, sizes, start)
    wanted = results(LoopBackend(model.copy_to(CPU), options), samples, sizes, start)
    torch.testing.assert_close(found, wanted, rtol=1e-7, atol=1e-8)


pairs = lambda least, most: st.tuples(st.integers(least, most), st.integers(least, most))  # noqa: E731
pointwise = st.sampled_from([*ACTIVATIONS, nn.Dropout(0.3), nn.Identity()])
on_images = st.one_of(
    pointwise,
    st.just(nn.Dropout2d(0.4)),
    st.builds(nn.MaxPool2d, pairs(2, 3), pairs(1, 3), pairs(0, 1), ceil_mode=st.booleans()),
    st.builds(nn.AvgPool2d, pairs(2, 3), pairs(1, 3), pairs(0, 1), st.booleans(), st.booleans()),
    st.builds(nn.AdaptiveAvgPool2d, pairs(1, 5)),
)
convolutions = st.builds(
    dict,
    out_channels=st.sampled_from([1, 3, 8, 19, 37]),
    kernel_size=pairs(1, 4),
    bias=st.booleans(),
).flatmap(
    lambda shape: st.one_of(
        st.fixed_dictionaries({"stride": pairs(1, 3), "padding": pairs(0, 2)}),
        st.sampled_from([{}, {"padding": "same"}]),
    ).map(lambda rest: shape | rest)
)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=12)
@given(
    image=st.tuples(st.integers(1, 3), st.integers(5, 9), st.integers(5, 9)),
    blocks=st.lists(st.tuples(st.lists(on_images, max_size=2), convolutions), max_size=2),
    middle=st.lists(on_images, max_size=2),
    hidden=st.lists(st.tuples(st.sampled_from([1, 7, 32, 75]), pointwise), max_size=2),
    frozen=st.sets(st.integers(0, 5), max_size=3),
    regresses=st.booleans(),
    sizes=st.lists(st.integers(4, 23), min_size=1, max_size=3),
    batch_size=st.sampled_from([1, 5, 13, "full"]),
    optimiser=st.sampled_from(OPTIMISERS),
)
def test_any_chain_trains_and_predicts_as_in_the_loop(
    backend, image, blocks, middle, hidden, frozen, regresses, sizes, batch_size, optimiser
):
    torch.manual_seed(0)
    layers = [layer for rest, options in blocks for layer in (*rest, nn.LazyConv2d(**options))]
    layers += [*middle, nn.Flatten()]
    layers += [layer for width, after in hidden for layer in (nn.LazyLinear(width), after)]
    module = nn.Sequential(*layers, nn.LazyLinear(3)).double()
    inputs = torch.randn(sum(sizes), *image, dtype=torch.float64)
    try:
        module(inputs.clone()).sum().backward()
    except RuntimeError:
        assume(False)  # the images have run out, or PyTorch needs what a layer overwrote
    for place, parameter in enumerate(list(module.parameters())[:-1]):
        parameter.requires_grad_(place not in frozen)
    targets = (
        torch.randn(len(inputs), 3).double() if regresses else torch.randint(3, (len(inputs),))
    )
    samples, task = Samples(inputs, targets), Regression() if regresses else Classification()
    options = {"batch_size": batch_size} | optimiser
    assert_as_in_the_loop(backend, module, task, samples, sizes, options)


def across(layer, x):
    """For a layer that takes its channels before its positions."""
    return layer(x.mT).mT


def attended(layer, x, y):
    later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
    padding = (y[:, :, 0] > 0.5) & (torch.arange(x.shape[1]) > 0)
    return layer(x, y, y, key_padding_mask=padding, attn_mask=later, need_weights=False)[0]


def overwritten(_, x, y):
    z = x.clone()
    z[:, 0] = y[:, -1]
    z[:, :, ::2] += y[:, :, 1::2]
    return z


def none(_):
    return nn.Identity()


# Each makes a layer of a width, and joins two sequences `[samples, positions, width]` into a third.
STEPS = {
    "dense": (lambda w: nn.Linear(w, w), lambda f, x, y: f(x)),
    "residual": (lambda w: nn.Linear(w, w), lambda f, x, y: x + f(y).tanh()),
    "used twice": (lambda w: nn.Linear(w, w), lambda f, x, y: f(f(x).sin()) - y @ f.weight),
    "gate": (none, lambda f, x, y: x * y.sigmoid()),
    "layer norm": (nn.LayerNorm, lambda f, x, y: f(x)),
    "rms norm": (nn.RMSNorm, lambda f, x, y: f(x)),
    "batch norm": (nn.BatchNorm1d, lambda f, x, y: across(f, x)),
    "group norm": (lambda w: nn.GroupNorm(2, w), lambda f, x, y: across(f, x)),
    "grouped": (lambda w: nn.Conv1d(w, w, 3, 1, 1, groups=2), lambda f, x, y: across(f, x)),
    "depthwise": (lambda w: nn.Conv1d(w, w, 3, 1, 1, groups=w), lambda f, x, y: across(f, x)),
    "dilated": (lambda w: nn.Conv1d(w, w, 3, 1, 2, dilation=2), lambda f, x, y: across(f, x)),
    "transposed": (lambda w: nn.ConvTranspose1d(w, w, 3, 1, 1), lambda f, x, y: across(f, x)),
    "pooled": (lambda w: nn.MaxPool1d(3, 1, 1), lambda f, x, y: across(f, x)),
    "largest": (lambda w: nn.AdaptiveMaxPool1d(1), lambda f, x, y: y + across(f, x)),
    "lstm": (lambda w: nn.LSTM(w, w, batch_first=True), lambda f, x, y: f(x)[0]),
    "gru": (
        lambda w: nn.GRU(w, w // 2, batch_first=True, bidirectional=True),
        lambda f, x, y: f(x)[0],
    ),
    "attention": (lambda w: nn.MultiheadAttention(w, 2, 0.2, batch_first=True), attended),
    "softmax": (none, lambda f, x, y: (x @ y.mT).softmax(-1) @ x),
    "dropout": (lambda w: nn.Dropout(0.3), lambda f, x, y: f(x) + y),
    "joined": (lambda w: nn.Linear(2 * w, w), lambda f, x, y: f(torch.cat([x, y], -1))),
    "shifted": (none, lambda f, x, y: functional.pad(x[:, 1:], (0, 0, 0, 1)) + y.roll(1, 2)),
    "centred": (none, lambda f, x, y: x - y.mean(1, keepdim=True) + y.amax(2, keepdim=True)),
    "overwritten": (none, overwritten),
    "stopped": (none, lambda f, x, y: torch.where(x > y, x, y.detach() * x)),
}


class Wired(nn.Module):
    """Each step reads two earlier sequences. The first is that of an embedding."""

    def __init__(self, width, wires):
        super().__init__()
        self.wires, self.embed = wires, nn.Embedding(11, width, padding_idx=0)
        self.layers = nn.ModuleList(STEPS[name][0](width) for name, _, _ in wires)
        self.head = nn.Linear(width, 3)

    def forward(self, tokens):
        found = [self.embed(tokens) + 0.1]
        for layer, (name, *places) in zip(self.layers, self.wires, strict=True):
            found.append(STEPS[name][1](layer, *(found[~(n % len(found))] for n in places)))
        return self.head(sum(found[-2:]).mean(1))


def assert_wired_as_in_the_loop(backend, width, length, wires, sizes, options):
    torch.manual_seed(0)
    samples = Samples(torch.randint(11, (sum(sizes), length)), torch.randint(3, (sum(sizes),)))
    module = Wired(width, wires).double()
    assert_as_in_the_loop(backend, module, Classification(), samples, sizes, options)


@pytest.mark.parametrize("backend", [next(iter(TARGETS)), "fused"])
@pytest.mark.parametrize("name", STEPS)
def test_each_kind_of_step_trains_as_in_the_loop(name, backend):
    wires = [("dense", 0, 0), (name, 0, 1)]
    assert_wired_as_in_the_loop(backend, 6, 3, wires, [7, 4], {"batch_size": 4})


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=10)
@given(
    width=st.sampled_from([4, 6, 18, 32]),
    length=st.integers(2, 5),
    wires=st.lists(
        st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 1), st.integers(0, 5)),
        min_size=2,
        max_size=6,
    ),
    sizes=st.lists(st.integers(4, 13), min_size=1, max_size=2),
    batch_size=st.sampled_from([5, 8, "full"]),
    optimiser=st.sampled_from([OPTIMISERS[0], OPTIMISERS[2]]),
)
def test_any_graph_trains_and_predicts_as_in_the_loop(
    backend, width, length, wires, sizes, batch_size, optimiser
):
    options = {"batch_size": batch_size} | optimiser
    assert_wired_as_in_the_loop(backend, width, length, wires, sizes, options)
