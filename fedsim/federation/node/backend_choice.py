"""Which back end a node trains with. Its trials run on the device that will train."""

import torch

from fedsim.core.errors import InputError
from fedsim.federation.node.setup import NodeSetup
from fedsim.federation.stages.base import restrictions_of
from fedsim.training.backends.choice import BackendChoice, Chooser
from fedsim.training.backends.private.independence import require_independent_samples
from fedsim.training.process import deterministic_kernels


def backend_for(setup: NodeSetup, device: torch.device) -> BackendChoice:
    chooser = chooser_on(device, setup)
    if device.type not in ("cpu", "cuda"):
        if chooser.dp_sgd is not None or setup.backend not in ("auto", "loop"):
            raise InputError(
                f'runtime.device: "{device.type}" runs only the plain loop, without DP-SGD. Set '
                'runtime.device = "cpu".'
            )
        return chooser.offloaded(device)
    if chooser.dp_sgd is not None:
        require_independent_samples(setup.model, setup.examples)
    with deterministic_kernels(device):
        if device.type == "cuda":
            chooser.require_gpu_support()
        return chooser.choose(setup.backend)


def chooser_on(device: torch.device, setup: NodeSetup) -> Chooser:
    model, examples = setup.model, setup.examples
    if device.type == "cuda":
        model, examples = model.copy_to(device), examples.to(device)
    dp_sgd = restrictions_of(setup.client_halves()).dp_sgd
    return Chooser(model, examples, setup.settings, dp_sgd, setup.data, setup.cohort_size)
