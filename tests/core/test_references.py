"""Which outer variables a user's method reads."""

import pytest

from fedsim import InputError

MODEL = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(64, 10)

    def forward(self, x):
        return self.net(x.flatten(1)) * {factor}

    def size(self):
        return sum(p.numel() for p in net.parameters())

net = Net()
"""


def net_with(factor):
    exec(MODEL.format(factor=factor), cell := {"__name__": "a notebook"})
    return cell["net"]


def test_an_attribute_and_a_method_that_is_never_called_may_name_the_model(run):
    assert run({"rounds": 1}, model=net_with("1")).summary["status"] == "completed"


def test_a_method_that_would_read_the_original_in_training_is_refused(run):
    with pytest.raises(InputError, match=r"Net\.forward names the model as an outer variable"):
        run({"rounds": 1}, model=net_with("(1 + net.training)"))
