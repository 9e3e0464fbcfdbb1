import copy

import torch
from support import blobs, weights
from torch import nn


def test_one_full_batch_step_on_every_client_is_gradient_descent_on_all_the_data(run):
    inputs, labels = blobs()
    model = nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3)).double()
    keys = {"partition.kind": "dirichlet", "client.batch_size": "full", "data.test_fraction": 0}
    result = run(keys | {"rounds": 5}, model=model, data=(inputs, labels))
    central = copy.deepcopy(model)
    optimiser = torch.optim.SGD(central.parameters(), lr=0.05)
    for _ in range(5):
        optimiser.zero_grad()
        nn.functional.cross_entropy(central(inputs.double()), labels).backward()
        optimiser.step()
    torch.testing.assert_close(weights(result.folder), central.state_dict(), rtol=0, atol=1e-12)


def test_the_mlp_learns_fashion_mnist_in_50_rounds(run, fashion_mnist):
    result = run({"data.path": fashion_mnist, "server.evaluate_every": 0}, "fashion-mlp")
    assert result.summary["test_accuracy"] >= 0.79
