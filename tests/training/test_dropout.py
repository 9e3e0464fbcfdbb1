"""Dropout's hashed masks: their distribution, and that every back end draws the same."""

import numpy as np
import pytest
import torch
from scipy import stats
from support import assert_agree, blobs
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fedsim
from fedsim.training.dropout import HashedDropout, MaskKeys

SEEDS = np.arange(2**63, 2**63 + 200, dtype=np.uint64)  # as a client's steps have them
SMALL = {"rounds": 2, "partition.kind": "quantity", "partition.clients": 4}


@pytest.mark.parametrize("rate", [0.01, 0.5, 0.9])
def test_masks_are_independent_coin_tosses(rate):
    first, second = (
        MaskKeys(SEEDS).masks(call, rate, (4096,), torch.zeros(1).double()) for call in (0, 1)
    )
    assert first.unique().tolist() == [0, 1 / (1 - rate)]
    kept, other = first.numpy() > 0, second.numpy() > 0
    for axis in (0, 1):
        tosses = kept.shape[axis]
        squares = (kept.sum(axis) - tosses * (1 - rate)) ** 2 / (tosses * rate * (1 - rate))
        assert 1e-4 < stats.chi2.cdf(squares.sum(), len(squares)) < 1 - 1e-4
    neighbours = [other, np.roll(kept, 1, 0), *(np.roll(kept, 2**n, 1) for n in range(11))]
    for neighbour in neighbours:
        assert abs(np.corrcoef(kept.ravel(), neighbour.ravel())[0, 1]) < 4.5 / kept.size**0.5


def test_a_rate_of_one_drops_everything_and_channels_go_as_one():
    with HashedDropout(MaskKeys(SEEDS)):
        assert not functional.dropout(torch.ones(50), 1.0).any()
        channels = functional.dropout2d(torch.ones(8, 9, 3, 3), 0.5).flatten(2)
    assert (channels == channels[..., :1]).all()
    assert channels.unique().tolist() == [0, 2]


def test_attention_drops_its_weights_after_the_softmax():
    query, key, value = torch.randn(3, 2, 4, 5, 6).double()
    with HashedDropout(MaskKeys(SEEDS), 7):
        found = functional.scaled_dot_product_attention(query, key, value, None, 0.3, True)
    future = torch.ones(5, 5).triu(1).bool()
    weights = (query @ key.mT / 6**0.5).masked_fill(future, -torch.inf).softmax(-1)
    torch.testing.assert_close(
        found, weights * MaskKeys(SEEDS).masks(0, 0.3, weights.shape, key)[7] @ value
    )


def chain():
    first = nn.Conv2d(1, 4, 2), nn.Dropout2d(0.3), nn.Dropout(0.1)
    return nn.Sequential(*first, nn.Flatten(), nn.Dropout(0.5), nn.Linear(36, 3))


def encoder():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.2, batch_first=True)
    return nn.Sequential(nn.Flatten(1, 2), layer, nn.Flatten(), nn.Linear(16, 3))


def images():
    inputs, labels = blobs(60, 16)
    return inputs.view(-1, 1, 4, 4), labels


@pytest.mark.parametrize(
    ("build", "backends"),
    [(chain, ["compiled", "fused", "vmap"]), (encoder, ["compiled", "fused", "vmap"])],
)
def test_every_back_end_draws_the_masks_of_the_loop(build, backends, run):
    live = {"model": build().double(), "data": images()}
    loop = run(SMALL | {"runtime.backend": "loop"}, **live)
    for backend in backends:
        assert_agree(run(SMALL | {"runtime.backend": backend}, **live).folder, loop.folder, 1e-11)


def test_dropout_regularises_as_its_closed_form_says(run):
    """For x = 1 and y = 1, the expected loss is least at w = 1 - p."""
    model = nn.Sequential(nn.Dropout(0.3), nn.Linear(1, 1, bias=False))
    keys = {"rounds": 30, "partition.clients": 4, "client.batch_size": "full", "client.lr": 0.2}
    keys |= {"data.standardize": False, "data.test_fraction": 0}
    result = run(keys, model=model, data=(torch.ones(8000, 1), torch.ones(8000)))
    assert result.model[1].weight.item() == pytest.approx(0.7, abs=1e-3)


class Recomputing(nn.Sequential):
    def forward(self, inputs):
        return checkpoint(super().forward, inputs, use_reentrant=False)


def test_a_module_that_recomputes_its_masks_keeps_pytorchs_own(capsys):
    fedsim.run({}, overrides=SMALL, model=Recomputing(*chain()), data=images(), out="run")
    assert "draws random numbers" in capsys.readouterr().err


class SharingAMask(nn.Linear):
    def forward(self, inputs):
        outputs = super().forward(inputs)
        with torch.random.fork_rng([]):
            first = functional.dropout(outputs, 0.5, self.training)
        return outputs + (first - functional.dropout(outputs, 0.5, self.training))


@pytest.mark.cpu
def test_a_module_that_draws_one_mask_twice_gets_it_twice(run):
    sharing, plain = SharingAMask(5, 3).double(), nn.Linear(5, 3).double()
    plain.load_state_dict(sharing.state_dict())
    found, wanted = (run(SMALL, model=model, data=blobs()) for model in (sharing, plain))
    assert_agree(found.folder, wanted.folder, 1e-12)
