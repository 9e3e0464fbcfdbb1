"""A loss that returns its batch's sum is trained on as it is, and reported for one sample."""

import pytest
import torch
from support import blobs
from torch import nn
from torch.nn.utils import parameters_to_vector

import fedsim


@pytest.mark.parametrize("backend", ["vmap", "loop"])
@pytest.mark.parametrize("slice_width", [7, 1000])
def test_its_full_gradient_is_that_of_a_batch_and_its_metric_a_mean(
    backend, slice_width, run, monkeypatch
):
    gradients = []

    class Probing(fedsim.Strategy):
        def train(self, cohort, z):
            gradients.append(cohort.gradient(z))
            return fedsim.Update({"delta": 0 * gradients[-1]})

        def aggregate(self, server, replies):
            return fedsim.Aggregate(server.model)

    shape = "fedsim.training.backends.base.Backend.full_pass_shape"
    monkeypatch.setattr(shape, lambda _, sizes: (slice_width, len(sizes)))
    torch.manual_seed(0)
    model, (inputs, labels) = nn.Linear(5, 3), blobs(30)
    keys = {"rounds": 1, "partition.clients": 1, "data.test_fraction": 0}
    keys |= {"client.batch_size": 4, "client.evaluation_batch_size": 9, "runtime.backend": backend}
    live = {"model": model, "data": (inputs, labels), "loss": nn.CrossEntropyLoss(reduction="sum")}
    result = run(keys, strategy=Probing(), **live)

    mean = nn.functional.cross_entropy(model(inputs), labels)
    assert result.summary["train_loss"] == pytest.approx(mean.item())
    wanted = parameters_to_vector(torch.autograd.grad(4 * mean, list(model.parameters())))
    torch.testing.assert_close(gradients[-1][0].cpu(), wanted)
