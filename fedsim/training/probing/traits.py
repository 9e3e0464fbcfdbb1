"""What a module and its loss do, found by running a copy of them on a few samples.

The traits decide which shortcuts are exact for it. None depends on timing, so the same scenario
always trains the same way. The copy's weights are perturbed, since a layer of zeros hides what
happens before it.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.module import _has_any_global_hook

from fedsim.core.randomness import global_generator_states, seeded
from fedsim.data.samples import Collated, SampleStore, Seeds
from fedsim.training.copying import gradient_hooks
from fedsim.training.dropout import HashedDropout, MaskKeys
from fedsim.training.module_with_loss import ModuleWithLoss, name_of
from fedsim.training.probing.attributes import attributes, changed
from fedsim.training.probing.operations import (
    CHECKPOINTING,
    CUSTOM_FUNCTION,
    GeneratorStates,
    Operations,
    backward_graph,
)
from fedsim.training.tasks import output_tensors

_PERTURBATION = 0.1
_VALUE_READERS = {"item", "tolist", "numpy", "equal", "allclose", "nonzero", "is_nonzero"}
_VALUE_READERS |= {"__bool__", "__int__", "__float__", "__index__", "__array__", "__contains__"}
_SIZE_READERS = {"shape", "size", "__len__", "numel", "nelement", "unbind", "split", "chunk"}


@dataclass(frozen=True)
class Traits:
    operations: frozenset[str]
    """The PyTorch functions that it calls, in either mode."""
    side_effect: str | None
    """What it does beside computing a loss and updating buffers, if anything, in words."""
    may_branch: bool
    """Python reads values of tensors, and so may do on other data what no probe has seen."""
    draws_random_numbers: bool
    has_hashed_dropout: bool
    """All that it draws are dropout's masks in training, which `HashedDropout` then supplies."""
    mixes_examples: bool
    """An example's output is not known to be the same in any batch, so padding may change it."""
    mixes_examples_in_evaluation: bool
    runs_users_code: bool
    """Its module or its loss is not made of PyTorch's and fedsim's own classes alone."""
    reads_batch_size: bool
    """The user's code looks at sizes, so it may treat a batch of any other size differently."""
    same_in_both_modes: bool
    """A training pass equals an evaluation pass and leaves the buffers alone."""
    changed_tensors: tuple[str, ...]
    """The buffers and frozen parameters that it changes."""
    hidden_state: tuple[str, ...]
    """The plain attributes that a second, equal pass changes again, such as a counter."""
    is_repeatable: bool
    """Whether that second pass gave the same loss."""
    unreached: tuple[str, ...]
    """The trainable parameters that get no gradient."""
    foreign_leaves: frozenset[int]
    """The ids of the tensors that get one, although neither the module nor its loss holds them."""
    pointwise_norms: tuple[str, ...]
    """BatchNorm layers that see one value a channel from each example."""
    bytes_per_example: int
    """What a backward pass keeps for each example."""
    widest_bytes: int
    """The largest single tensor's part of that."""
    convolution_work: int
    """Multiplications in convolutions for each example."""
    patch_values: int
    """How many numbers their patches hold."""
    head: str | None = None
    """The dense or convolutional layer that it calls last."""

    @property
    def leaves_no_trace(self) -> bool:
        """Whether a pass is known to change nothing but buffers, so that a copy can be reused."""
        return self.side_effect is None and not self.may_branch

    @property
    def is_thread_safe(self) -> bool:
        """The global generators cannot be seeded for two clients at once."""
        return self.leaves_no_trace and (self.has_hashed_dropout or not self.draws_random_numbers)


@dataclass(frozen=True)
class _Pass:
    loss: float
    operations: list[str]
    draws: bool
    keeps_tensors: bool
    leaves: list[Tensor]
    changed_tensors: list[str]
    attributes: dict[str, object]


def perturbed(weights: Tensor) -> Tensor:
    """Near `weights` and with their signs, but with no zeros or equal entries."""
    noise = _PERTURBATION * torch.randn_like(weights)
    return torch.where(weights == 0, noise, weights * noise.exp())


@torch.enable_grad()
def find_traits(original: ModuleWithLoss, examples: SampleStore) -> Traits:
    """Probe with a batch of an even size, at least four."""
    probe, size, half = original.copy(), len(examples), len(examples) // 2
    batch, halves = examples.whole(), (examples[:half].whole(), examples[half:].whole())
    trainable = {name_of(n): p for n, p in probe.named_parameters() if p.requires_grad}
    with seeded(0, "probe"), torch.no_grad():
        for value in trainable.values():
            value.copy_(perturbed(value))
    values = _tensors(original) | {name: value.clone() for name, value in trainable.items()}
    at_first = attributes(probe)
    first, second = (_run(probe, True, values, batch) for _ in range(2))
    unreached = tuple(name for name, value in trainable.items() if value.grad is None)
    evaluated = _run(probe, False, values, batch)
    passes = first, evaluated
    with seeded(0, "probe"):
        pointwise_norms, convolution_work, patches, head = _watch_layers(probe.train(), batch, size)
        kept, arrays = _bytes_kept(probe, batch)
        kept_for_half, halved = _bytes_kept(probe, halves[0])
        is_users = any(map(_is_users, probe.modules()))
        recomputes = is_users and _recomputes(probe, batch)
        is_dropout = first.draws and not evaluated.draws and examples.has_fixed_shapes
        is_dropout = is_dropout and _draws_only_masks(probe, batch)
        is_dropout = is_dropout and not _rewinds_the_generator(probe, batch)
        # No shortcut takes samples of several shapes, so for them it need not be known.
        may_be_cut = examples.has_fixed_shapes and not probe.task.call.returns_loss
        independent = may_be_cut and _treats_examples_alone(probe, batch, halves, first.draws)
        alone_in_evaluation = may_be_cut and not (evaluated.draws or evaluated.changed_tensors)
        alone_in_evaluation &= not batch_statistics_layers(probe.eval())
        alone_in_evaluation = alone_in_evaluation and _treats_examples_alone(
            probe, batch, halves, False
        )
    changes = list(dict.fromkeys(name for one in passes for name in one.changed_tensors))
    moved = [path for one in passes for path in changed(at_first, one.attributes)]
    own = {id(value) for part in probe.modules() for value in vars(part).values()}
    own |= {id(value) for value in probe.parameters()}
    lasting = {id(leaf) for leaf in first.leaves} & {id(leaf) for leaf in second.leaves}
    draws, is_repeatable = first.draws or evaluated.draws, repr(first.loss) == repr(second.loss)
    weights = [name for name in changes if isinstance(original.tensor(name), nn.Parameter)]
    effects = {
        "has a gradient hook on a parameter": any(
            any(gradient_hooks(value)) for value in probe.parameters()
        ),
        f"changes its parameter '{next(iter(weights), '')}' as it runs": weights,
        f"changes its attribute '{name_of(next(iter(moved), ''))}' as it runs": moved,
        "stores tensors as it runs": second.keeps_tensors or evaluated.keeps_tensors,
        "gives two losses for one batch": not is_repeatable,
    }
    normalises = bool(batch_statistics_layers(probe.train()))
    same_passes = (first.loss, first.operations) == (evaluated.loss, evaluated.operations)
    growth = [(whole - part) // half for whole, part in zip(arrays, halved, strict=False)]
    names = frozenset(first.operations + evaluated.operations + [CHECKPOINTING] * recomputes)
    side_effect = next((effect for effect, found in effects.items() if found), None)
    # A pass that is repeated for the backward one would count its calls of dropout twice.
    is_seen_whole = not side_effect and names.isdisjoint(
        {*_VALUE_READERS, CHECKPOINTING, CUSTOM_FUNCTION}
    )
    return Traits(
        operations=names,
        side_effect=side_effect,
        may_branch=not names.isdisjoint(_VALUE_READERS),
        draws_random_numbers=draws,
        has_hashed_dropout=is_dropout and is_seen_whole,
        mixes_examples=normalises or bool(changes) or not independent,
        mixes_examples_in_evaluation=not alone_in_evaluation,
        runs_users_code=is_users or probe.task.user_loss is not None,
        reads_batch_size=bool(names & _SIZE_READERS) and is_users,
        same_in_both_modes=same_passes and not (changes or draws),
        changed_tensors=tuple(name for name in changes if name not in trainable),
        hidden_state=tuple(map(name_of, changed(first.attributes, second.attributes))),
        is_repeatable=is_repeatable,
        unreached=unreached,
        foreign_leaves=frozenset(lasting - own),
        pointwise_norms=pointwise_norms,
        bytes_per_example=max((kept - kept_for_half) // half, examples.sample_bytes),
        widest_bytes=max(1, examples.sample_bytes, *growth),
        convolution_work=convolution_work,
        patch_values=patches,
        head=head,
    )


def batch_statistics_layers(module: nn.Module) -> dict[str, _BatchNorm]:
    """The BatchNorm layers that, in their present mode, normalise by the batch's statistics."""
    return {
        name: layer
        for name, layer in module.named_modules()
        if isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None)
    }


def has_hooks(module: nn.Module) -> bool:
    """Whether a call runs more than its class's `forward`."""
    forward = module._forward_hooks, module._forward_pre_hooks
    backward = module._backward_hooks, module._backward_pre_hooks
    return any(forward + backward) or "forward" in vars(module) or bool(_has_any_global_hook())


def _is_users(module: nn.Module) -> bool:
    return has_hooks(module) or not type(module).__module__.startswith(("torch.nn.", "fedsim."))


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    found = [*module.named_parameters(), *module.named_buffers()]
    return {name_of(path): value for path, value in found}


def _run(
    probe: ModuleWithLoss,
    training: bool,
    values: dict[str, Tensor],
    batch: Collated,
) -> _Pass:
    """A forward and a backward pass from these `values`, which are put back afterwards."""
    probe.train(training).zero_grad()
    versions = {name: value._version for name, value in _tensors(probe).items()}
    with seeded(0, "probe"):
        generators, batch = global_generator_states(), batch.clone()
        with Operations() as operations:
            loss = probe(*batch)
        nodes = list(backward_graph(loss))
        custom = any(isinstance(node, BackwardCFunction) for node in nodes)
        leaves = [node.variable for node in nodes if hasattr(node, "variable")]
        unmarked = [leaf for leaf in leaves if leaf.grad is None]
        loss.backward()
        draws = generators != global_generator_states()
    value, now = float(loss.detach()), _tensors(probe)
    del loss, nodes
    for leaf in unmarked:  # one may be the user's own
        leaf.grad = leaf.grad if any(leaf is own for own in now.values()) else None
    changes = [
        name
        for name, before in values.items()
        if not _equal(now[name], before)
        or (isinstance(now[name], nn.Parameter) and now[name]._version != versions[name])
    ]
    keeps = operations.any_result_is_kept([*now.values(), *leaves])
    names = operations.names + [CUSTOM_FUNCTION] * custom
    result = _Pass(value, names, draws, keeps, leaves, changes, attributes(probe))
    for name in changes:
        if now[name].shape != values[name].shape:
            raise ValueError(f"'{name}' changes its shape, so clients' values cannot be averaged")
        now[name].data = values[name].detach().clone()
    return result


def _equal(one: Tensor, other: Tensor) -> bool:
    if one.layout != torch.strided:
        return True  # a sparse buffer is a constant, such as a graph
    return torch.equal(one, other) or (
        one.shape == other.shape and torch.allclose(one, other, 0, 0, equal_nan=True)
    )


def _watch_layers(
    probe: ModuleWithLoss, batch: Collated, size: int
) -> tuple[tuple[str, ...], int, int, str | None]:
    module = probe.module
    kinds = _BatchNorm | nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.Linear
    names = {layer: name for name, layer in module.named_modules() if isinstance(layer, kinds)}
    pointwise_norms: list[str] = []
    work: list[int] = []
    patches: list[int] = []
    last: dict[str, str] = {}

    def watch(layer: Any, _: object, output: Tensor) -> None:
        if not isinstance(layer, _BatchNorm):
            last["head"] = names[layer].partition(".lora_")[0]  # an adapter belongs to its layer
            if not isinstance(layer, nn.Linear):
                work.append(output.numel() * layer.weight[0].numel())
                patches.append(work[-1] // layer.out_channels * layer.groups)
        elif output.numel() == size * layer.num_features:
            pointwise_norms.append(names[layer])

    hooks = [layer.register_forward_hook(watch) for layer in names]
    if hooks:
        probe.task.call(module, *batch.clone())
    for hook in hooks:
        hook.remove()
    return tuple(pointwise_norms), sum(work) // size, sum(patches) // size, last.get("head")


def _bytes_kept(probe: ModuleWithLoss, batch: Collated) -> tuple[int, list[int]]:
    """In all, and in each array."""
    sizes: list[int] = []
    arrays: list[int] = []

    def measure(tensor: Tensor) -> Tensor:
        sizes.append(tensor.numel() * tensor.element_size())
        # oneDNN keeps all the steps of a recurrent layer in one array of bytes.
        arrays.append(0 if tensor.dtype == torch.uint8 else sizes[-1])
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(measure, lambda tensor: tensor):
        probe(*batch.clone())
    return sum(sizes), arrays


def _rewinds_the_generator(probe: ModuleWithLoss, batch: Collated) -> bool:
    """A module may do so to use one mask twice, which hashed masks would not repeat."""
    with GeneratorStates() as watched:
        probe.train()(*batch.clone())
    return len(set(watched.before_draws)) < len(watched.before_draws)


def _draws_only_masks(probe: ModuleWithLoss, batch: Collated) -> bool:
    generators = global_generator_states()
    with HashedDropout(None):
        probe(*batch.clone())
    return generators == global_generator_states()


def _recomputes(probe: ModuleWithLoss, batch: Collated) -> bool:
    """Checkpointing works through hooks on saved tensors, or through a function of its own."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(CHECKPOINTING):
            loss = probe(*batch.clone())
    except RuntimeError:
        return True
    return any(node.name().startswith("Checkpoint") for node in backward_graph(loss))


class _HalfMasks(MaskKeys):
    """Those of half a batch, if each example has its own run of places in the whole batch's."""

    def __init__(self, seeds: Seeds, half: int) -> None:
        super().__init__(seeds)
        self._half = half

    def masks(self, call: int, rate: float, shape: Sequence[int], like: Tensor) -> Tensor:
        return super().masks(call, rate, (2, *shape), like)[:, self._half]


def _treats_examples_alone(
    probe: ModuleWithLoss, batch: Collated, halves: Sequence[Collated], draws: bool
) -> bool:
    """Whether the first and the second half of a batch get the outputs that they would alone."""
    outputs, seeds = [], np.zeros(1, np.uint64)
    every_keys = MaskKeys(seeds), _HalfMasks(seeds, 0), _HalfMasks(seeds, 1)
    for each, keys in zip((batch, *halves), every_keys, strict=True):
        with HashedDropout(keys) if draws else nullcontext():
            outputs.append(probe.task.call(probe.module, *each.clone()))
    whole, *parts = map(output_tensors, outputs)
    for together, *apart in zip(whole, *parts, strict=True):
        if not together.dim() or any(part.shape != together.chunk(2)[0].shape for part in apart):
            return False
        joined = torch.cat(apart)
        if not torch.equal(together, joined):
            if not joined.is_floating_point():
                return False
            scale = float(joined.detach().nan_to_num(0, 0, 0).abs().max())
            rounding = 1e3 * torch.finfo(joined.dtype).eps * scale
            if not torch.allclose(together, joined, rtol=0, atol=rounding, equal_nan=True):
                return False
    return True
