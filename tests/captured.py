"""Back ends that run a captured graph, built without the trial, and what they are compared in."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from fedsim.data.samples import ClientData
from fedsim.training.backends.compiled.backend import CompiledBackend, Compilers
from fedsim.training.backends.compiled.llvm.target import Target
from fedsim.training.backends.fused.backend import FusedBackend
from fedsim.training.graphs.steps import CapturedSteps
from fedsim.training.layout import Layout
from fedsim.training.local_training import LocalTraining
from fedsim.training.model import Model
from fedsim.training.module_with_loss import ModuleWithLoss
from fedsim.training.objective import Pull, Terms
from fedsim.training.probing.traits import find_traits
from fedsim.training.trainer import Trainer

CPU = torch.device("cpu")
HOST = Target.of_host()
# LLVM splits vectors that are too wide, so any processor runs the tiles of AVX-512, AVX2 and NEON.
TARGETS = {
    f"{bits} bits, {registers} registers": replace(HOST, vector_bits=bits, registers=registers)
    for bits, registers in ((512, 32), (256, 16), (128, 32))
}
ACTIVATIONS = [
    nn.ReLU(inplace=True),
    nn.ReLU6(),
    nn.Hardtanh(-0.3, 0.6),
    nn.LeakyReLU(0.2),
    nn.ELU(0.7),
    nn.SELU(),
    nn.Sigmoid(),
    nn.Tanh(),
    nn.SiLU(),
    nn.Softplus(2, 3),
    nn.GELU(),
    nn.GELU("tanh"),
]
OPTIMISERS = [
    {},
    {"weight_decay": 0.1},
    {"momentum": 0.8, "clip_norm": 0.5},
    {"optimizer": "adamw", "lr": 0.001},
]


def model_of(module, task, samples):
    with_loss = ModuleWithLoss(module, task)
    trained = {name: value for name, value in module.named_parameters() if value.requires_grad}
    layout = Layout(trained, dict(module.named_buffers()), next(module.parameters()).dtype)
    return Model(with_loss, find_traits(with_loss, samples[:4]), layout, CPU)


def compiled(model, samples, options, target=HOST):
    compilers = Compilers(CapturedSteps(model, samples[:4]), target)
    backend = CompiledBackend(model.copy_to(CPU), options, compilers)
    backend._loop = None  # what it handed over would agree with the loop in any case
    return backend


def fused(model, samples, options):
    return FusedBackend(model.copy_to(CPU), options, CapturedSteps(model, samples[:4]))


def results(backend, samples, sizes, start):
    data = ClientData.from_owners(samples, np.repeat(np.arange(len(sizes)), sizes), len(sizes))
    _, buffers = backend.model.read()
    epochs, lr = np.full(len(sizes), 1.5), backend.settings.lr
    training = LocalTraining(Trainer(backend, data, 0), data.clients, epochs, buffers, 1, lr)
    trained = training.descend(start, Terms(Pull(0.5 * start, 0.1)), None)
    outputs = torch.cat([found for found, _ in backend.predictions(start, buffers, samples)])
    return [trained, training.gradient(start), training.work.loss_sum, outputs, *training.buffers]
