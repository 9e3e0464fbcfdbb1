"""Plain PyTorch loops that a federation of two equal clients must reproduce."""

import copy

import torch
from torch.nn import functional
from torch.utils.data import ConcatDataset

ROUNDS, LR = 3, 0.3
TWINS = {"rounds": ROUNDS, "partition.kind": "column", "client.batch_size": "full", "client.lr": LR}


def twice(samples, **more):
    """Both clients hold all the samples, which are the test set too."""
    owners = [0] * len(samples) + [1] * len(samples)
    return {"train": ConcatDataset([samples, samples]), "test": samples, "client": owners, **more}


def descended(model, loss_of, rounds=ROUNDS, steps=1, optimizer=None):
    """A copy after these rounds, in each of which the optimiser starts afresh."""
    model = copy.deepcopy(model)
    for _ in range(rounds):
        trainable = [p for p in model.parameters() if p.requires_grad]
        fresh = optimizer(trainable) if optimizer else torch.optim.SGD(trainable, LR)
        for _ in range(steps):
            fresh.zero_grad()
            loss_of(model).backward()
            fresh.step()
    return model


def assert_same_weights(found, wanted, tolerance=1e-10):
    torch.testing.assert_close(found.state_dict(), wanted.state_dict(), rtol=0, atol=tolerance)


def token_loss(scores, targets):
    return functional.cross_entropy(scores.flatten(0, 1), targets.flatten())
