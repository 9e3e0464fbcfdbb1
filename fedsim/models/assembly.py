"""From a `[model]` section to a model that is known to fit the data."""

import logging
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fedsim.core.errors import InputError, abridge, blame_input
from fedsim.core.limits import require_memory
from fedsim.core.randomness import seeded
from fedsim.core.storage.formats import FORMAT
from fedsim.data.dataset import Dataset
from fedsim.data.samples import Samples
from fedsim.data.spec import DataSpec, Scaling
from fedsim.models import compatibility, predictions
from fedsim.models.source import ModelSource
from fedsim.training.copying import methods_naming, reachable
from fedsim.training.layout import Buffers, Layout
from fedsim.training.model import Model
from fedsim.training.module_with_loss import LOSS_PREFIX, ModuleWithLoss, is_of_loss, name_of
from fedsim.training.probing.traits import Traits, find_traits
from fedsim.training.tasks import Classification, Likelihood, Loss, Objective, Regression, Task

logger = logging.getLogger(__name__)

_PROBE_SAMPLES = 6
# Modules for training and evaluation, messages, a gradient, and the server's in float64.
_COPIES_OF_A_WEIGHT = 16
_MODELS_FOR = {
    "objective": 'An analytic objective takes "point", which you get by leaving model.name out',
    "tokens": 'Text takes "transformer", "hardmax-transformer" or a model of your own. Integer '
    "inputs count as token ids; if they are features, return them as floats",
}


@dataclass(frozen=True)
class Assembled:
    model: Model
    spec: DataSpec
    """The data's specification. `binary_targets` stays only if the loss takes them as labels."""
    examples: Samples
    """A few scaled samples to try the model on."""
    stored_dtypes: dict[str, torch.dtype]

    def model_at(self, parameters: Tensor, buffers: Buffers) -> Model:
        """A copy with these values, in evaluation mode."""
        model = self.model.copy_to(self.model.device)
        model.write(parameters, buffers)
        model.with_loss.eval()
        return model

    def state_dict(self, module: nn.Module) -> dict[str, Tensor]:
        """The module's tensors, in the types that the user gave them."""
        state = module.state_dict()
        return {name: state[name].to(kind) for name, kind in self.stored_dtypes.items()}

    def start(self) -> dict[str, Tensor]:
        """What `assemble` needs to begin from the same point again."""
        return self.state_dict(self.model.module) | self.model.loss_state()

    def notes(self) -> dict[str, str]:
        """Lines for the start-up summary."""
        kept = [name for name, training in self.model.with_loss.mode_switches if not training]
        line = f"{abridge(kept)} came in evaluation mode, and will stay in it"
        notes = {"not in training": line} if kept else {}
        own = [name.removeprefix(LOSS_PREFIX) for name in self.model.loss_state()]
        return notes | ({"loss": f"its {abridge(own)} will be trained too"} if own else {})


def assemble(
    source: ModelSource,
    user_loss: Loss | None,
    data: Dataset,
    seed: int,
    start: dict[str, Tensor] | None = None,
    format: int = FORMAT,
) -> Assembled:
    """`start` replaces the initial weights. `format` is that of the run folder that it is from."""
    spec = data.spec
    if spec.kind not in source.kinds:
        remedy = _MODELS_FOR.get(spec.kind, 'Use "mlp" or "linear"')
        raise InputError(f"model.name: this model does not take this kind of data. {remedy}.")
    usual = _task(source.loss, user_loss, data)
    if (task := source.task(usual, spec)) is None:
        raise InputError('model.name: this data has no targets. Use "flow" to learn its density.')
    rows = np.linspace(0, len(data.train) - 1, _PROBE_SAMPLES).astype(np.int64)
    with seeded(seed, "model"):
        built = source.build_for(spec, data.train) if start is None else source.restore(spec, start)
        _require_memory(built)
        with blame_input("model.name: the module cannot be copied", "Keep only tensors in it."):
            with_loss = ModuleWithLoss.copy_of(built, task).cpu().train()
        state = with_loss.module.state_dict()
        stored = {name: value.dtype for name, value in state.items() if isinstance(value, Tensor)}
        dtype = _training_dtype(with_loss.module)
        examples = spec.prepare(data.train[rows], dtype)
        _materialise(with_loss.cast(dtype), examples, spec)
    if start is not None:
        load_weights(with_loss.module, {n: v for n, v in start.items() if not is_of_loss(n)})
        for name in filter(is_of_loss, start):
            with blame_input("model.loss: it is not the run's own", "Put the old loss back."):
                with_loss.tensor(name).data.copy_(start[name])
    with seeded(0, "probe"), torch.enable_grad():
        if usual is not None and not isinstance(task, Likelihood):
            usual, spec = _task_for_outputs(usual, with_loss.copy(), examples, data, format)
            task = source.task(replace(usual, user_loss=with_loss.task.user_loss), spec) or task
            with_loss.task, examples = task, spec.prepare(data.train[rows], dtype)
    with blame_input("model.name: a training step failed", "Correct the module or its loss."):
        traits = find_traits(with_loss, *examples.tensors)
    _check_traits(traits, built, user_loss)
    layout = _layout(with_loss, traits, examples, dtype, format)
    return Assembled(Model(with_loss, traits, layout, torch.device("cpu")), spec, examples, stored)


def _training_dtype(module: nn.Module) -> torch.dtype:
    """Half precision would lose small updates, so such a module trains in float32."""
    dtype = reduce(torch.promote_types, (p.dtype for p in module.parameters()), torch.float32)
    if dtype.is_complex or not any(p.requires_grad for p in module.parameters()):
        raise InputError(
            "model.name: the module needs trainable parameters, all real. Unfreeze some, and "
            "store complex ones as pairs of reals."
        )
    return dtype


@torch.no_grad()
def _materialise(with_loss: ModuleWithLoss, examples: Samples, spec: DataSpec) -> None:
    """Run the module once if that gives it tensors, as it does lazy layers."""

    def shapes(module: nn.Module) -> dict[str, object]:
        found = [*module.named_parameters(), *module.named_buffers()]
        return {name: None if is_lazy(value) else value.shape for name, value in found}

    module, trial = with_loss.module, with_loss.copy().module
    with seeded(0, "probe"):
        compatibility.outputs_on(trial, examples, spec)
    if shapes(trial) != shapes(module):
        compatibility.outputs_on(module, examples, spec)
        with_loss.train()


def _task_for_outputs(
    task: Task, trial: ModuleWithLoss, examples: Samples, data: Dataset, format: int
) -> tuple[Task, DataSpec]:
    """The task with the metrics that the outputs support, and its specification."""
    spec, loss = data.spec, trial.eval().task.user_loss
    outputs = compatibility.outputs_on(trial.module, examples, spec)
    may_be_labels = spec.binary_targets and format > 1
    spec = spec.model_copy(update={"binary_targets": False})
    if loss is None:
        compatibility.require_fitting_outputs(outputs, examples, spec)
        return task, spec
    task = replace(task, user_loss=loss)
    if isinstance(task, Regression) and may_be_labels:
        labels = (spec.target_scaling.undo(examples.targets) > 0.5).to(examples.targets)
        if (on_labels := predictions.as_labels(task, outputs, labels)) is not None:
            compatibility.require_fitting_loss(
                loss, outputs, replace(examples, targets=labels), spec
            )
            unscaled = {"target_scaling": Scaling(), "binary_targets": True}
            return on_labels, spec.model_copy(update=unscaled)
    compatibility.require_fitting_loss(loss, outputs, examples, spec)
    if isinstance(task, Regression):
        return predictions.with_rmse(task, outputs, examples.targets, spec), spec
    assert isinstance(task, Classification)
    return predictions.with_accuracy(task, outputs, examples.targets, len(spec.classes)), spec


def _check_traits(traits: Traits, module: nn.Module, loss: Loss | None) -> None:
    """Report the parts of the user's objects that cannot be trained as expected."""
    objects = reachable([module, loss])
    if method := next(methods_naming(objects, module), None):
        logger.warning(
            "%s names the model as an outer variable, and so sees the original and not the copy "
            "that trains. Pass the model to its constructor.",
            method,
        )
    fixed = [part for part in objects if isinstance(part, nn.Module) and not part.training]
    strays = traits.foreign_leaves - {id(value) for part in fixed for value in part.parameters()}
    if strays:
        raise InputError(
            "model.name: the module or its loss uses a parameter that neither holds, so it would "
            "never be trained. Make it an attribute of the module, or of a loss that is an "
            "nn.Module. If it is meant to stay as it is, call requires_grad_(False) on it."
        )
    if traits.hidden_state:
        logger.warning(
            "The module's %s changes with every call, and starts afresh for each client in each "
            "round. To carry a value on, make it a buffer; draw random numbers with torch.randn "
            "and the like, which are seeded.",
            abridge(f"'{name}'" for name in traits.hidden_state),
        )
    elif not traits.is_repeatable:
        logger.warning(
            "The module or its loss gives two results for one batch and seed, so this run cannot "
            "be repeated or resumed exactly. Keep its state in buffers."
        )


def _layout(
    with_loss: ModuleWithLoss, traits: Traits, examples: Samples, dtype: torch.dtype, format: int
) -> Layout:
    """Lay out what is sent: trainable parameters, buffers, and all else that changes."""
    module, changed = with_loss.module, traits.changed_tensors
    trainable: dict[str, Tensor] = {
        name_of(path): value for path, value in with_loss.named_parameters() if value.requires_grad
    }
    if format == 1:
        # Its checkpoints have no place for a loss or for frozen parameters, and which buffers they
        # hold was found with every part in training mode.
        for name in list(filter(is_of_loss, trainable)):
            trainable.pop(name).requires_grad_(False)
        if with_loss.mode_switches:
            trained = with_loss.copy()
            trained.mode_switches = []
            changed = find_traits(trained, *examples.tensors).changed_tensors
        changed = tuple(name for name, _ in module.named_buffers() if name in changed)
    # Buffers outside the `state_dict` are constants, unless the module changes any buffer.
    buffers, saved = dict(module.named_buffers()), module.state_dict()
    has_state = not buffers.keys().isdisjoint(changed)
    buffers = {
        name: value
        for name, value in buffers.items()
        if (name in saved or has_state) and not (value.is_complex() or value.is_sparse)
    } | {name: with_loss.tensor(name) for name in changed}
    if complex_names := [name for name, value in buffers.items() if value.is_complex()]:
        raise InputError(
            f"model.name: training changes the complex buffer '{complex_names[0]}', which cannot "
            "be sent. Store it as pairs of reals."
        )
    return Layout(trainable, buffers, dtype)


def _require_memory(module: nn.Module) -> None:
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
    if data.objective is not None:
        if name is not None:
            raise InputError("model.loss: this data brings its own loss. Leave model.loss out.")
        return Objective(function=data.objective.function, minimum=data.objective.minimum)
    if not spec.outputs:
        return None
    if user_loss is None and name is not None and (name == "cross-entropy") != bool(spec.classes):
        job = "classification" if spec.classes else "regression"
        raise InputError(f"model.loss: '{name}' is no loss for {job}. Leave model.loss out.")
    if spec.classes:
        return Classification(user_loss)
    factor = 0.5 if name == "half-mse" else 1.0
    return Regression(user_loss, factor=factor, target_scale=spec.target_scaling.std)
