"""Which back end a node trains with. Its trials run on the device that will train."""

import torch

from fedsim.core.errors import InputError
from fedsim.data.samples import SampleStore
from fedsim.federation.node.setup import NodeSetup
from fedsim.federation.stages.base import restrictions_of
from fedsim.training.backends.choice import (
    BackendChoice,
    choose_backend,
    choose_offloaded_backend,
    require_gpu_support,
)
from fedsim.training.backends.private.choice import choose_private_backend
from fedsim.training.backends.private.independence import require_independent_samples
from fedsim.training.model import Model
from fedsim.training.process import deterministic_kernels
from fedsim.training.settings import ClientSettings


def backend_for(setup: NodeSetup, device: torch.device) -> BackendChoice:
    dp_sgd = restrictions_of(setup.client_halves()).dp_sgd
    if device.type not in ("cpu", "cuda"):
        if dp_sgd is not None or setup.backend not in ("auto", "loop"):
            raise InputError(
                f'runtime.device: "{device.type}" runs only the plain loop, without DP-SGD. Set '
                'runtime.device = "cpu".'
            )
        return choose_offloaded_backend(setup.model, setup.examples, device)
    if dp_sgd is not None:
        require_independent_samples(setup.model, setup.examples)
    given = for_trials_on(device, setup)
    with deterministic_kernels(device):
        if device.type == "cuda":
            require_gpu_support(*given)
        if dp_sgd is not None:
            return choose_private_backend(setup.backend, *given, dp_sgd)
        return choose_backend(setup.backend, *given)


def for_trials_on(
    device: torch.device, setup: NodeSetup
) -> tuple[Model, SampleStore, ClientSettings]:
    if device.type == "cpu":
        return setup.model, setup.examples, setup.settings
    return setup.model.copy_to(device), setup.examples.to(device), setup.settings
