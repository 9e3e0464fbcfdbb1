"""A robust rule protects BatchNorm's statistics as well as the weights."""

import pytest
import torch
from support import by_client, weights
from torch import nn

CLIENTS = 7


@pytest.mark.parametrize(
    "name",
    ["median", "krum", "geometric-median", "centred-clipping", "flwr:FedMedian", "flwr:Krum"],
)
def test_a_poisoned_client_does_not_move_the_statistics(name, run):
    inputs = torch.randn(CLIENTS, 8, 3, generator=torch.Generator().manual_seed(0)).double()
    inputs[2] *= 1e4
    model = nn.Sequential(nn.BatchNorm1d(3, momentum=1), nn.Linear(3, 2)).double()
    keys = {"strategy.name": name, "rounds": 1, "client.batch_size": "full"}
    keys |= {"data.test_fraction": 0, "partition.kind": "column"}
    data = by_client(list(inputs), CLIENTS * [torch.arange(8) % 2])
    saved = weights(run(keys, model=model, data=data).folder)
    torch.testing.assert_close(saved["0.running_mean"], inputs.mean(1).median(0).values)
    torch.testing.assert_close(saved["0.running_var"], inputs.var(1).median(0).values)
    assert saved["0.num_batches_tracked"] == 1
