"""The model, the data and plain PyTorch training."""

from functools import cache

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(1, 16, 3)
        self.hidden = nn.Linear(16 * 3 * 3, 64)
        self.head = nn.Linear(64, 10)

    def forward(self, images):
        maps = functional.max_pool2d(functional.relu(self.convolution(images)), 2)
        return self.head(functional.relu(self.hidden(maps.flatten(1))))


@cache
def load_data():
    """The training samples and the test samples."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 4 - 1
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    labels = torch.tensor(digits.target)
    return tuple((images[rows], labels[rows]) for rows in (order[:1500], order[1500:]))


def load_partition(partition, partitions, batch_size):
    images, labels = load_data()[0]
    own = TensorDataset(images[partition::partitions], labels[partition::partitions])
    return DataLoader(own, batch_size, shuffle=True)


def train(net, loader, epochs, lr):
    optimizer, losses = torch.optim.SGD(net.parameters(), lr, momentum=0.9), []
    for _ in range(epochs):
        for images, labels in loader:
            optimizer.zero_grad()
            loss = functional.cross_entropy(net(images), labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return sum(losses) / len(losses)


@torch.no_grad()
def evaluate(net):
    images, labels = load_data()[1]
    scores = net(images)
    accuracy = (scores.argmax(1) == labels).double().mean()
    return {"loss": functional.cross_entropy(scores, labels).item(), "accuracy": accuracy.item()}
