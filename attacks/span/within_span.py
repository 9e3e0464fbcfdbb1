"""Matching the dense layers' update with inputs that are confined to their known span."""

from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..cases.observation import twice_differentiable
from ..client.layers import AttackedLayer, layers_of
from ..client.soft_gates import SoftGates
from ..optimisation.search import Search
from ..optimisation.whitening import Whitener

_RATES = 0.3, 0.02  # of the inputs' coordinates, and of the errors
_FIRST_GATE_WIDTH, _LAST_GATE_WIDTH = 0.3, 0.05
_REWHITEN_EVERY, _RIDGE = 25, 0.1
_HEAD_WEIGHT, _BOUNDS_WEIGHT, _ONE_HOT_WEIGHT = 0.3, 0.03, 0.3
_NOISE, _NOISY_SHARE = 0.15, 0.8
_PRIOR = 0.5


@dataclass(frozen=True)
class AffineSpan:
    """The flattened inputs origin + coordinates @ directions, with orthonormal directions."""

    origin: Tensor
    directions: Tensor

    @classmethod
    def of(cls, basis: Tensor, near: Tensor) -> "AffineSpan":
        """From a basis of the vectors [input, 1], with the origin as `near` as can be."""
        ones = basis[:, -1]
        level = torch.linalg.svd(ones[None])[2][1:] @ basis[:, :-1]
        directions = torch.linalg.qr(level.T)[0].T.to(near)
        origin = (ones / ones.square().sum() @ basis[:, :-1]).to(near)
        return cls(origin + (near - origin) @ directions.T @ directions, directions)


def match_within(
    search: Search, span: AffineSpan, known: Tensor, start: Tensor | None, iterations: int
) -> tuple[Tensor, float]:
    """All the client's flattened inputs, of which `known` are fixed, and the loss that is left.

        minimise sum_l |A_l (d_l^T x_l - N g_l) B_l|^2 / |A_l N g_l B_l|^2

    x_l are layer l's inputs, d_l its errors, and A_l and B_l whiten them. The errors at the output
    are free, since a trained model's change much along the client's path. Noise shakes the search
    out of mixtures of samples.
    """
    view, space, generator = search.view, search.view.space, search.generator
    model, count = view.model, view.samples
    model.write(view.start + view.middle * view.update, view.buffers)
    model.set_mode(True, count)
    layers = [x for x in layers_of(view) if x.is_product and isinstance(x.module, nn.Linear)]
    sums = {layer.module: count * layer.matrix(view.split(view.mean_gradient)) for layer in layers}

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=space.dtype)

    free = 0.3 * random(count - len(known), len(span.directions))
    free = free if start is None else (start - span.origin) @ span.directions.T
    shaped = (count, *space.spec.input_shape)
    errors = 0.1 * random(*_forward(search, layers, span.origin.expand(count, -1), 1)[0].shape)
    variables = [free.requires_grad_(), errors.requires_grad_()]
    adam = torch.optim.Adam([{"params": [v]} for v in variables], betas=(0.9, 0.99))
    whitened: dict[nn.Module, tuple[Whitener, Whitener, Tensor]] = {}
    is_softmax = model.task.per_example and bool(space.spec.classes) and errors.shape[1:] > (1,)
    search.expect(iterations)
    for step in range(iterations):
        share = step / iterations
        for group, rate in zip(adam.param_groups, _RATES, strict=True):
            group["lr"] = rate * min(1, (step + 1) / 20) * (1.01 - share)
        inputs = torch.cat([known, span.origin + free @ span.directions])
        width = _FIRST_GATE_WIDTH * (_LAST_GATE_WIDTH / _FIRST_GATE_WIDTH) ** share
        scores, calls = _forward(search, layers, inputs, width)
        last = errors - errors.mean(dim=1, keepdim=True) if is_softmax else errors
        deltas = torch.autograd.grad(
            scores, [y for _, y in calls.values()], last, create_graph=True, materialize_grads=True
        )
        misses: list[Tensor] = []
        for (module, (x, _)), delta in zip(calls.items(), deltas, strict=True):
            if step % _REWHITEN_EVERY == 0:
                left, right = (
                    Whitener(delta, _RIDGE),
                    Whitener(x, _RIDGE, None if misses else count),
                )
                whitened[module] = left, right, left(right(sums[module]).T).T
            left, right, target = whitened[module]
            misses.append(_relative_miss(left(delta), right(x), target))
        loss = mismatch = sum(misses[:-1]) + _HEAD_WEIGHT * misses[-1]
        inside = inputs.detach().clone().view(shaped)
        space.clamp_(inside)
        loss = loss + _BOUNDS_WEIGHT * (inputs - inside.flatten(1)).square().sum() / count
        # Little else holds a sample whose error is small.
        loss = loss + _PRIOR * (1 - share) * (inputs - span.origin).square().mean()
        if is_softmax and view.defence is None:  # clipping changes the errors' scale
            loss = loss + _ONE_HOT_WEIGHT * _far_from_one_hot(scores.softmax(dim=1) - last) / count
        for variable, slope in zip(variables, torch.autograd.grad(loss, variables), strict=True):
            variable.grad = slope.nan_to_num(0, 0, 0)
        adam.step()
        free.data += _NOISE * max(0, 1 - share / _NOISY_SHARE) * random(*free.shape)
        search.advance(mismatch.item())
    return inside.flatten(1), mismatch.item()


def _forward(
    search: Search, layers: list[AttackedLayer], inputs: Tensor, gate_width: float
) -> tuple[Tensor, dict[nn.Module, tuple[Tensor, Tensor]]]:
    """The scores, and the input and output of each layer that takes one vector a sample."""
    space, model = search.view.space, search.view.model
    by_module, calls = {layer.module: layer for layer in layers}, {}

    def hook(module: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if output.dim() == 2:
            calls[module] = by_module[module].patches(given[0])[:, 0], output
        return output.clone()  # the next layer may work in place

    gates = SoftGates(gate_width, exact_gradient=False)
    with ExitStack() as stack, twice_differentiable(model), gates:
        for module in by_module:
            stack.callback(module.register_forward_hook(hook).remove)
        outputs = model.module(space.to_model(inputs.reshape(-1, *space.spec.input_shape)))
    return model.task.scores(outputs), calls


def _relative_miss(errors: Tensor, inputs: Tensor, target: Tensor) -> Tensor:
    """|errors^T inputs - target|^2 / |target|^2, without forming the product."""
    own = ((errors @ errors.T) * (inputs @ inputs.T)).sum()
    return 1 + (own - 2 * (errors @ target * inputs).sum()) / (target.square().sum() + 1e-30)


def _far_from_one_hot(labels: Tensor) -> Tensor:
    spread = (1 - labels.clamp(0, 1).square().sum(dim=1)).abs().sum()
    return (-labels).relu().square().sum() + 0.1 * spread
