"""A key beside a function of the user's is obeyed or refused."""

from pathlib import Path

import numpy as np
import pytest
import torch

from fedsim import InputError

CODE = """
import torch

def data(**options):
    assert set(options) <= {"rows"}, options
    rows = options.get("rows", 40)
    return torch.arange(rows * 2.0).view(-1, 2) / rows, torch.arange(rows) % 2

def deaf(rows=40, **options):
    return data(rows=rows)

def clashing(train_size):
    return data()

class Net(torch.nn.Sequential):
    def __init__(self, **options):
        first = lambda: torch.nn.Linear(2, 3, **options)
        super().__init__(first(), torch.nn.Linear(3, 2))

class Deaf(torch.nn.Linear):
    def __init__(self, **options):
        super().__init__(2, 2)

def wipe(inputs):
    return 0 * inputs
"""


@pytest.fixture
def own(run):
    Path("own.py").write_text(CODE)
    keys = {"rounds": 1, "data.name": "own.py:data", "model.name": "own.py:Net"}
    return lambda more: run(keys | more)


def test_fedsim_acts_on_its_keys_and_the_function_gets_the_others(own):
    keys = {"data.rows": 30, "data.test_size": 1, "model.bias": False}
    start = own(keys | {"rounds": 0}).model
    frozen = own(keys | {"model.freeze": ["1.weight"]})
    assert start[0].bias is None
    assert frozen.summary["gradient_evaluations"] % 24 == 0
    assert frozen.summary["test_accuracy"] in (0, 1)
    assert torch.equal(frozen.model[1].weight, start[1].weight)
    assert not torch.equal(frozen.model[0].weight, start[0].weight)
    # Inputs of zeros give the first layer no gradient.
    wiped = own(keys | {"data.augment": "own.py:wipe"})
    assert torch.equal(wiped.model[0].weight, start[0].weight)
    assert "test_auc" in own({"model.metrics": ["auc"]}).summary


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"data.standardise": True}, "Did you mean 'standardize'"),
        ({"model.metric": "auc"}, "Did you mean 'metrics'"),
        ({"data.name": "own.py:deaf", "data.row": 5}, "Did you mean 'rows'"),
        ({"model.name": "own.py:Deaf", "model.depht": 5}, "model.depht: there is no such option"),
        ({"data.task": "regression", "data.ignore_index": 1}, "every target is scored"),
        ({"data.target": "price"}, "an argument named 'target'"),
        ({"data.name": "own.py:clashing", "data.train_size": 9}, "Rename the argument"),
    ],
)
def test_a_key_that_would_be_lost_is_refused(keys, complaint, own):
    with pytest.raises(InputError, match=complaint):
        own(keys)


@pytest.mark.parametrize("model", ["lenet", "cnn", "resnet"])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_convolution_does_not_take_an_images_rows_for_channels(model, channels, run):
    data = np.zeros((20, 28, 28, channels), np.uint8), np.arange(20) % 2
    with pytest.raises(InputError, match="channels last"):
        run({"model.name": model}, data=data)
