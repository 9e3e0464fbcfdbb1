import re
from pathlib import Path

import pytest
import torch
from support import blobs, weights
from torch import nn

from fedsim import InputError
from fedsim.data.spec import DataSpec
from fedsim.experiments.scenario.sections import MODEL


@pytest.mark.parametrize(
    ("name", "options", "shape", "parameters"),
    [
        ("linear", {}, (1, 28, 28), 7850),
        ("mlp", {}, (1, 28, 28), 50_890),
        ("lenet", {}, (1, 32, 32), 61_706),
        ("cnn", {}, (1, 28, 28), 582_026),
        ("resnet", {"norm": "group"}, (3, 32, 32), 272_474),
        ("resnet", {"depth": 18}, (3, 32, 32), 11_173_962),
    ],
)
def test_models_have_their_well_known_sizes(name, options, shape, parameters):
    spec = DataSpec(kind="image", input_shape=shape, classes=tuple("0123456789"))
    module = MODEL.resolve(name)(**options).build(spec)
    assert sum(parameter.numel() for parameter in module.parameters()) == parameters
    assert module(torch.zeros(2, *shape)).shape == (2, 10)


@pytest.mark.parametrize("name", ["linear", "mlp", "lenet", "cnn", "resnet"])
def test_every_model_learns_the_digits_with_the_defaults(name, run):
    keys = {"model.name": name, "partition.clients": 2, "rounds": 6 if name == "lenet" else 2}
    assert run(keys | {"server.evaluate_every": 0}).summary["test_accuracy"] > 0.7


OWN = """
import torch
from torch import nn

def line(start, dtype="float64"):
    layer = nn.Linear(1, 1, bias=False).to(getattr(torch, dtype))
    nn.init.constant_(layer.weight, start)
    return layer

def absolute(outputs, targets):
    assert targets.shape[1:] == (1,)
    return (outputs - targets).abs().mean()

def data():
    return torch.tensor([1.0, 3.0]), torch.tensor([10.0, 10.0])

def broken():
    return 1 / 0
"""


def test_a_users_model_loss_and_data_from_a_file(run):
    Path("own.py").write_text(OWN)
    keys = {"model.name": "own.py:line", "model.start": 0.1, "model.loss": "own.py:absolute"}
    keys |= {"data.name": "own.py:data", "data.test_fraction": 0, "partition.clients": 1}
    weight = weights(run(keys | {"rounds": 1}).folder)["weight"]
    assert weight.dtype == torch.float64
    assert weight.item() == pytest.approx(0.1 + 0.05 * 2, abs=1e-15)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model.name": "own.py:lin"}, "Did you mean 'line'?"),
        ({"model.name": "own.py:line"}, "needs the argument 'start'"),
        ({"model.name": "own.py:line", "model.strat": 1}, "Did you mean 'start'?"),
        (
            {"model.name": "own.py:line", "model.start": 1},
            "cannot take this data's inputs, [batch,",
        ),
        ({"model.name": "own.py:broken"}, "own.py, line 18"),
        ({"model.name": "own.py:data"}, "Return a torch.nn.Module"),
        ({"strategy.name": "own.py:data"}, "not a subclass of fedsim.Strategy"),
        ({"model.loss": "mse"}, "no loss for classification"),
        ({"model.name": "cnn", "data.name": "synthetic"}, "takes images"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(keys, message, run):
    Path("own.py").write_text(OWN)
    with pytest.raises(InputError, match=re.escape(message)):
        run(keys)


def test_too_few_outputs_and_an_unreduced_loss_are_refused(run):
    with pytest.raises(InputError, match=r"returns \[6, 2\], and this data needs \[6, 3\]"):
        run(model=nn.Linear(5, 2), data=blobs())
    with pytest.raises(InputError, match="batch mean"):
        run(data=blobs(), loss=nn.CrossEntropyLoss(reduction="none"))


def test_one_logit_with_the_users_loss_is_scored_by_its_sign(run):
    def logistic(outputs, targets):
        return nn.functional.binary_cross_entropy_with_logits(outputs[:, 0], targets.float())

    result = run({"rounds": 20}, model=nn.Linear(5, 1), data=blobs(classes=2), loss=logistic)
    assert result.summary["test_accuracy"] > 0.9


def test_a_module_that_works_in_place_does_not_spoil_the_data(run):
    class Halving(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs.mul_(0.5))

    rows = run({"rounds": 3, "client.lr": 1e-12}, model=Halving(5, 3), data=blobs()).metrics
    assert rows[0]["test_loss"] == pytest.approx(rows[2]["test_loss"])
