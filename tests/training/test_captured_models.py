"""What a captured graph covers beyond one tensor and a built-in loss, and where it gives way."""

import pytest
import torch
from support import assert_agree, blobs
from torch import nn
from torch.nn import functional

import fedsim
from fedsim.training.graphs import tracer

pytestmark = pytest.mark.cpu

KEYS = {"rounds": 2, "partition.kind": "quantity", "partition.clients": 3, "client.batch_size": 4}


@pytest.fixture
def chosen(run, capsys):
    """The line that names the back end, once its run has agreed with the loop."""

    def chosen(model, keys=KEYS, **live):
        result = fedsim.run({}, overrides=keys, model=model.double(), out="chosen", **live)
        (line,) = (
            own for own in capsys.readouterr().err.splitlines() if own.startswith("training")
        )
        loop = run(keys | {"runtime.backend": "loop"}, model=model, **live)
        assert_agree(result.folder, loop.folder, 1e-10)
        assert result.summary["test_loss"] == pytest.approx(loop.summary["test_loss"], abs=1e-10)
        return line.split(maxsplit=1)[1]

    torch.manual_seed(0)
    return chosen


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(9, 4), nn.Linear(6, 2)

    def forward(self, words, present, numbers):
        mean = (self.words(words) * present[..., None]).sum(1) / present.sum(1, keepdim=True)
        return self.head(torch.cat([mean, numbers], 1))


def test_several_inputs_of_several_types(chosen):
    samples = [
        {"words": torch.randint(9, (5,)), "present": torch.arange(5) <= n % 5}
        | {"numbers": torch.randn(2).double(), "label": n % 2}
        for n in range(40)
    ]
    data = torch.utils.data.Subset(samples, range(40))
    assert chosen(TwoInputs(), data=data).startswith("compiled")


def test_a_target_for_each_position_of_which_some_are_ignored(chosen):
    tokens = torch.randint(7, (40, 6))
    targets = tokens.roll(1, 1).masked_fill(torch.rand(40, 6) < 0.3, -100)
    targets[:, 0] = tokens[:, 0]
    model = nn.Sequential(nn.Embedding(7, 5), nn.Tanh(), nn.Linear(5, 7))
    assert chosen(model, data=(tokens, targets)).startswith("compiled")


def test_a_loss_of_the_whole_batch(chosen):
    def loss(outputs, targets):
        return functional.cross_entropy(outputs, targets) + outputs.mean(0).square().sum()

    assert chosen(nn.Linear(5, 3), data=blobs(40), loss=loss).startswith("compiled")


def test_a_hundred_layers(chosen):
    layers = [layer for _ in range(100) for layer in (nn.Linear(5, 5), nn.Tanh())]
    assert chosen(nn.Sequential(*layers, nn.Linear(5, 3)), data=blobs(30)).startswith("compiled")


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x[..., None])[0][:, -1]


def test_too_long_a_sequence_goes_to_the_loop_with_the_reason(chosen, monkeypatch):
    monkeypatch.setattr(tracer, "MOST_OPERATORS", 200)
    line = chosen(Recurrent(1, 3, batch_first=True), data=blobs(30, 20))
    assert line.startswith("loop")
    assert "more than 200 operations" in line


def test_a_recurrent_layer_is_captured_only_in_the_first_rounds(run, monkeypatch):
    made, counts, original = [], [], tracer.Tracer.__init__
    monkeypatch.setattr(tracer.Tracer, "__init__", lambda *a: made.append(original(*a)))
    live = {"model": Recurrent(1, 3, batch_first=True), "data": blobs(30)}
    run(KEYS | {"rounds": 5}, callback=lambda _: counts.append(len(made)), **live)
    assert 0 < counts[0] == counts[-1]
