"""From a `[model]` section to a model that is known to fit the data."""

import copy
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fedsim.data.dataset import Dataset
from fedsim.data.samples import Samples
from fedsim.data.spec import DataSpec
from fedsim.errors import InputError, abridge, blame_input
from fedsim.limits import require_memory
from fedsim.models.source import ModelSource
from fedsim.randomness import seeded
from fedsim.tasks import Classification, Likelihood, Loss, Regression, Task
from fedsim.training.layout import Buffers, copy_sharing_frozen
from fedsim.training.model import Model
from fedsim.training.traits import find_traits

_PROBE_SAMPLES = 6
# Modules for training and evaluation, messages, a gradient, and the server's in float64.
_COPIES_OF_A_WEIGHT = 16
_MODELS_FOR = {
    "objective": 'An analytic objective takes "point", which you get by leaving model.name out',
    "tokens": 'Text takes "transformer", "hardmax-transformer" or a model of your own',
}


@dataclass(frozen=True)
class Assembled:
    model: Model
    examples: Samples
    """A few scaled samples to try the model on."""
    stored_dtypes: dict[str, torch.dtype]

    def module_at(self, parameters: Tensor, buffers: Buffers) -> nn.Module:
        """A copy of the module with these values, in evaluation mode."""
        module = copy_sharing_frozen(self.model.module)
        self.model.layout.write(module, parameters, buffers)
        return module.eval()

    def state_dict(self, module: nn.Module) -> dict[str, Tensor]:
        """The module's tensors, in the types that the user gave them."""
        state = module.state_dict()
        return {name: state[name].to(kind) for name, kind in self.stored_dtypes.items()}


def assemble(
    source: ModelSource,
    user_loss: Loss | None,
    data: Dataset,
    seed: int,
    start: dict[str, Tensor] | None = None,
) -> Assembled:
    if data.spec.kind not in source.kinds:
        remedy = _MODELS_FOR.get(data.spec.kind, 'Use "mlp" or "linear"')
        raise InputError(f"model.name: this model does not take this kind of data. {remedy}.")
    task = source.task(_task(source.loss, user_loss, data), data.spec)
    if task is None:
        raise InputError('model.name: this data has no targets. Use "flow" to learn its density.')
    with seeded(seed, "model"):
        built = (
            source.build_for(data.spec, data.train)
            if start is None
            else source.restore(data.spec, start)
        )
        _require_room(built)
        with blame_input("model.name: the module cannot be copied", "Keep only tensors in it."):
            module = copy.deepcopy(built).cpu()
        stored = {n: v.dtype for n, v in module.state_dict().items() if isinstance(v, Tensor)}
        # Half precision would lose small updates, so such a module trains in float32.
        dtype = reduce(torch.promote_types, (p.dtype for p in module.parameters()), torch.float32)
        if dtype.is_complex or not any(p.requires_grad for p in module.parameters()):
            raise InputError(
                "model.name: the module needs trainable parameters, all real. Unfreeze some, and "
                "store complex ones as pairs of reals."
            )
        rows = np.linspace(0, len(data.train) - 1, _PROBE_SAMPLES).astype(np.int64)
        examples = data.spec.prepare(data.train[rows], dtype)
        _check_fit(module.to(dtype), task, examples, data.spec)
    if start is not None:
        load_weights(module, start)
    with blame_input("model.name: a training step failed", "Correct the module or its loss."):
        traits = find_traits(module, task, *examples.tensors)
    return Assembled(Model(module, task, traits, dtype), examples, stored)


def _require_room(module: nn.Module) -> None:
    known = [value for value in module.parameters() if not is_lazy(value)]
    needed = sum(v.nbytes * (_COPIES_OF_A_WEIGHT if v.requires_grad else 2) for v in known)
    what = f"model.name: training {sum(value.numel() for value in known):,} parameters"
    require_memory(needed, what, "Make the model smaller, or freeze more of it.")


def load_weights(module: nn.Module, start: dict[str, Tensor]) -> None:
    shapes = {
        name: start.get(name, torch.empty(0)).shape if is_lazy(value) else value.shape
        for name, value in module.state_dict().items()
        if isinstance(value, Tensor)
    }
    stored = {name: value.shape for name, value in start.items()}
    if changed := sorted({name for name, _ in shapes.items() ^ stored.items()}):
        raise InputError(
            f"model.name: the model is not the one that this run began with ({abridge(changed)} "
            "differ). Put the old model back, or start a new run."
        )
    module.load_state_dict(start, strict=False)


def _task(name: str | None, user_loss: Loss | None, data: Dataset) -> Task | None:
    spec = data.spec
    if data.task is not None:
        if name is not None:
            raise InputError("model.loss: this data brings its own loss. Leave model.loss out.")
        return data.task
    if not spec.outputs:
        return None
    if user_loss is None and name is not None and (name == "cross-entropy") != bool(spec.classes):
        job = "classification" if spec.classes else "regression"
        raise InputError(f"model.loss: '{name}' is no loss for {job}. Leave model.loss out.")
    if spec.classes:
        return Classification(user_loss)
    return Regression(user_loss, 0.5 if name == "half-mse" else 1.0, spec.target_scaling.std)


@torch.no_grad()
def _check_fit(module: nn.Module, task: Task, examples: Samples, spec: DataSpec) -> None:
    """Run the module once, which also gives lazy layers their shapes."""
    shape = ["batch", *spec.input_shape]
    with blame_input(
        f"model.name: the module cannot take this data's inputs, [{', '.join(map(str, shape))}]",
        "Match its first layer to them; nn.Flatten() makes images into rows.",
    ):
        outputs = module.eval()(examples.inputs)
    if task.user_loss is not None:
        with blame_input("model.loss: the function failed", "It gets (outputs, targets)."):
            loss = task.user_loss(outputs, examples.targets)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise InputError("model.loss: the function must return the batch mean, as a tensor.")
        return
    if isinstance(task, Likelihood):
        return
    found = list(outputs.shape) if isinstance(outputs, Tensor) else []
    if spec.classes:
        fits = len(found) == 2 and found[0] == len(examples) and found[1] >= spec.outputs
    else:
        fits = bool(found) and outputs.numel() == len(examples) * spec.outputs
    if not fits:
        raise InputError(
            f"model.name: for {len(examples)} samples the module returns "
            f"{found or type(outputs).__name__}, and this data needs "
            f"[{len(examples)}, {spec.outputs}]. Change its last layer, or set model.loss."
        )
