"""Ordinary PyTorch that a shortcut could get wrong. Each part maps `[n, 4]` to `[n, 4]`."""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

WIDTH = 4
PARTS = {}


def part(build):
    PARTS[build.__name__] = build
    return build


def linear():
    return nn.Linear(WIDTH, WIDTH)


class Layered(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = linear()


@part
def dense():
    return nn.Sequential(linear(), nn.Tanh())


@part
def batch_norm():
    return nn.BatchNorm1d(WIDTH)


@part
def frozen():
    return linear().requires_grad_(False)


@part
def frozen_in_eval_mode():
    layers = nn.Sequential(linear(), nn.BatchNorm1d(WIDTH), nn.Dropout(0.5))
    return layers.requires_grad_(False).eval()


@part
def trained_in_eval_mode():
    return nn.BatchNorm1d(WIDTH).eval()


@part
def registered_twice():
    layer = linear()
    return nn.Sequential(layer, nn.GELU(), layer)


@part
def tied():
    first, second = linear(), linear()
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


@part
def zeros():
    layer = linear()
    nn.init.zeros_(layer.weight)
    return layer


@part
def parametrised():
    return parametrizations.weight_norm(linear())


@part
def spectral_norm_hook():
    return nn.utils.spectral_norm(linear())


@part
def parameter_hook():
    layer = linear()
    layer.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return layer


@part
def hook_after_accumulation():
    def halve(parameter):
        parameter.grad.mul_(0.5)

    layer = linear()
    layer.bias.register_post_accumulate_grad_hook(halve)
    return layer


@part
def forward_hook():
    layer = linear()
    layer.register_forward_hook(lambda _, __, output: output.sin())
    return layer


@part
def backward_hook():
    layer = nn.Tanh()
    layer.register_full_backward_hook(lambda _, inputs, __: tuple(3 * g for g in inputs))
    return layer


@part
class NoGrad(Layered):
    def forward(self, x):
        with torch.no_grad():
            shift = self.layer(x)
        return x + shift


@part
class Unused(Layered):
    def forward(self, x):
        return x


@part
class StraightThrough(nn.Module):
    def forward(self, x):
        return x + (x.round() - x).detach()


@part
class Reversal(nn.Module):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.view_as(x)

        @staticmethod
        def backward(ctx, gradient):
            return -gradient

    def forward(self, x):
        return self.Reverse.apply(x)


@part
class ActivationHook(nn.Module):
    def forward(self, x):
        x = x.tanh()
        if x.requires_grad:
            x.register_hook(lambda gradient: 0.3 * gradient)
        return x


@part
class Checkpointed(Layered):
    reentrant = False

    def forward(self, x):
        return checkpoint(lambda x: self.layer(x).tanh(), x, use_reentrant=self.reentrant)


@part
class Reentrant(Checkpointed):
    reentrant = True


@part
class ClampsItsWeight(Layered):
    def forward(self, x):
        if self.training:
            with torch.no_grad():
                self.layer.weight.clamp_(-0.3, 0.3)
        return self.layer(x)


@part
class ClampsItsData(Layered):
    def forward(self, x):
        if self.training:
            self.layer.weight.data.clamp_(-0.3, 0.3)
        return self.layer(x)


@part
class MeanTeacher(Layered):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Parameter(self.layer.weight.detach().clone(), requires_grad=False)

    def forward(self, x):
        if self.training:
            self.teacher.data.lerp_(self.layer.weight.data, 0.5)
        return self.layer(x) + x @ self.teacher


@part
class ReplacesItsBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(WIDTH))

    def forward(self, x):
        if self.training:
            self.centre = 0.5 * (self.centre + x.detach().mean(dim=0))
        return x - self.centre


@part
class Lambda(Layered):
    def __init__(self):
        super().__init__()
        self.apply_layer = lambda x: self.layer(x).tanh()

    def forward(self, x):
        return self.apply_layer(x)


@part
class HookedFeatures(Layered):
    def __init__(self):
        super().__init__()
        self.features = features = {}
        self.layer.register_forward_hook(lambda _, __, output: features.update(last=output))

    def forward(self, x):
        self.layer(x)
        return x + self.features["last"]


@part
class OnlyInTraining(nn.Module):
    def forward(self, x):
        return 2 * x if self.training else x


@part
class Centring(nn.Module):
    def forward(self, x):
        return x - 0.5 * x.mean(dim=0)


@part
class ByBatchSize(nn.Module):
    def forward(self, x):
        return x if len(x) < 8 else 2 * x


@part
class Experts(nn.Module):
    """Which of its layers gets a gradient depends on the batch."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([linear(), linear()])

    def forward(self, x):
        return self.layers[int(x.sum() * 1e3) % 2](x)


@part
class InPlace(nn.Module):
    def forward(self, x):
        return functional.relu((x + 1).mul_(0.5), inplace=True)


class Lookup(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.table = nn.Embedding(3, WIDTH, **options)

    def forward(self, x):
        return x + self.table(x[:, :3].argmax(dim=1))


for _options in ({"padding_idx": 0}, {"scale_grad_by_freq": True}, {"padding_idx": -1}):
    PARTS[f"embedding {_options}"] = lambda options=_options: Lookup(**options)


@part
class FunctionalLookup(Lookup):
    def forward(self, x):
        return x + functional.embedding(x[:, :3].argmax(dim=1), self.table.weight, 1)


@part
class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("turn", torch.tensor([0.6 + 0.8j, 1j]), persistent=False)

    def forward(self, x):
        return torch.view_as_real(torch.view_as_complex(x.view(-1, 2, 2)) * self.turn).flatten(1)
