"""From a `[model]` section to a model that is known to fit the data."""

import cProfile
import logging
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fedsim.core.errors import InputError, abridge, blame_input
from fedsim.core.limits import require_memory
from fedsim.core.randomness import seeded
from fedsim.data.dataset import Dataset
from fedsim.data.remote import made_up_samples
from fedsim.data.samples import Collated, SampleStore
from fedsim.data.spec import DataSpec
from fedsim.models import compatibility
from fedsim.models.adaptation import require_adapters_in_use
from fedsim.models.source import Built, ModelFunction, ModelSource
from fedsim.models.stored_weights import (
    StoredWeights,
    checksum_of_the_rest,
    load_earlier_run,
    load_weights,
)
from fedsim.models.task_choice import find_call, task_for_outputs, usual_task
from fedsim.models.token_inputs import fitted_to_tokens, masked_id, require_every_text_works
from fedsim.training.calling import Call
from fedsim.training.copying import methods_naming, reachable
from fedsim.training.layout import Buffers, Layout
from fedsim.training.model import Model
from fedsim.training.module_with_loss import LOSS_PREFIX, ModuleWithLoss, is_of_loss, name_of
from fedsim.training.probing.traits import Traits, find_traits
from fedsim.training.tasks import Likelihood, Loss, Task

logger = logging.getLogger(__name__)

_PROBE_SAMPLES = 6
# Modules for training and evaluation, messages, a gradient, and the server's in float64.
_COPIES_OF_A_WEIGHT = 16
_LARGE_FROZEN_BYTES = 20e6
_MODELS_FOR = {
    "structured": "Samples with several inputs, or with inputs of different shapes, take a model "
    'of your own or an "hf:" one',
    "objective": 'An analytic objective takes "point", which you get by leaving model.name out',
    "tokens": 'Text takes "transformer", "hardmax-transformer" or a model of your own. Integer '
    "inputs count as token ids; if they are features, return them as floats",
}


@dataclass(frozen=True)
class Assembled:
    model: Model
    spec: DataSpec
    """The data's specification. `binary_targets` stays only if the loss takes them as labels."""
    examples: SampleStore
    """A few scaled samples to try the model on."""
    stored_dtypes: dict[str, torch.dtype]
    """Of the tensors that the run folder holds."""
    origin: str | None
    """That of a pretrained model's weights."""
    frozen_checksum: str | None
    """Of the frozen weights, if the run folder does not hold them."""
    description: str | None

    def model_at(self, parameters: Tensor, buffers: Buffers) -> Model:
        """A copy with these values, in evaluation mode."""
        model = self.model.copy_to(self.model.device)
        model.write(parameters, buffers)
        model.with_loss.eval()
        return model

    def state_dict(self, module: nn.Module) -> dict[str, Tensor]:
        """The module's stored tensors, in the types that the user gave them."""
        state = module.state_dict()
        return {name: state[name].to(kind) for name, kind in self.stored_dtypes.items()}

    def start(self) -> dict[str, Tensor]:
        """What `assemble` needs to begin from the same point again."""
        return self.state_dict(self.model.module) | self.model.loss_state()

    def notes(self) -> dict[str, str]:
        """Lines for the start-up summary."""
        kept = [name for name, training in self.model.with_loss.mode_switches if not training]
        line = f"{abridge(kept)} will stay in evaluation mode"
        notes = {"not in training": line} if kept else {}
        if self.origin is not None:
            notes["weights"] = self.origin
        if self.description is not None:
            notes["loaded as"] = self.description
        if (preprocess := self.model.task.call.preprocess) is not None:
            notes["preprocessing"] = str(preprocess)
        if self.model.task.call.returns_loss:
            notes["loss"] = "the module's own"
        own = [name.removeprefix(LOSS_PREFIX) for name in self.model.loss_state()]
        return notes | ({"loss": f"its {abridge(own)} will be trained too"} if own else {})


def assemble(
    source: ModelSource,
    user_loss: Loss | None,
    data: Dataset,
    seed: int,
    start: StoredWeights | None = None,
    earlier: StoredWeights | None = None,
) -> Assembled:
    """`start` restores a stored run's initial weights. A new run may take an `earlier` one's."""
    spec = data.spec
    if spec.kind not in source.kinds:
        remedy = _MODELS_FOR.get(spec.kind, 'Use "mlp" or "linear"')
        raise InputError(f"model.name: this model does not take this kind of data. {remedy}.")
    usual = usual_task(source.loss, user_loss, data)
    if (task := source.training_task(usual, spec)) is None:
        raise InputError('model.name: this data has no targets. Use "flow" to learn its density.')
    with seeded(seed, "model"):
        built = source.make(spec, data.train if start is None else start.tensors)
        spec = fitted_to_tokens(spec, built.module)
        call = Call(built.preprocessing, masked_id=masked_id(spec, built.module))
        with_loss = _own_copy(source, built, replace(task, call=call), earlier)
        state = with_loss.module.state_dict()
        stored = {name: value.dtype for name, value in state.items() if isinstance(value, Tensor)}
        dtype = _training_dtype(with_loss.module)
        batch = _examples(data, spec, dtype).whole()
        with seeded(0, "probe"):
            call = find_call(with_loss.cast(dtype), batch, spec)
        with_loss.task = replace(with_loss.task, call=call)
        spec = spec.model_copy(update={"target_name": spec.target_name or call.target_name})
        _materialise(with_loss, batch, spec)
    if start is not None:
        _load(with_loss, start)
    with seeded(0, "probe"), torch.enable_grad():
        if usual is not None and not isinstance(task, Likelihood):
            usual, spec = task_for_outputs(usual, with_loss.copy(), batch, spec)
            with_loss.task = (
                source.training_task(replace(usual, user_loss=with_loss.task.user_loss), spec)
                or task
            )
        if start is None and isinstance(source, ModelFunction):
            require_every_text_works(with_loss, data)
    examples = _examples(data, spec, dtype)
    with blame_input("model.name: a training step failed", "Correct the module or its loss."):
        traits = find_traits(with_loss, examples)
    _check_traits(traits, built.module, user_loss)
    require_adapters_in_use(with_loss.module, traits)
    _refuse_use_of_the_original(with_loss, examples, built.module, user_loss)
    if with_loss.constants.intersection(traits.changed_tensors):
        raise InputError("model.freeze: the model changes weights that are frozen. Freeze others.")
    if built.origin is not None:  # a library's model branches only to skip work, as on a full mask
        traits = replace(traits, may_branch=False)
    layout = _layout(with_loss, traits, dtype)
    frozen = _frozen_tensors(with_loss.module, traits)
    saves_frozen = source.saves_frozen if start is None else start.frozen_checksum is None
    if saves_frozen and start is None:
        _mention_large(frozen, source)
    if earlier is not None and not saves_frozen:  # building the model may no longer give them
        of_frozen = checksum_of_the_rest(with_loss.module, stored.keys() - frozen.keys())
        saves_frozen = of_frozen != earlier.frozen_checksum
    stored = {name: kind for name, kind in stored.items() if saves_frozen or name not in frozen}
    checksum = (
        None if saves_frozen or not frozen else checksum_of_the_rest(with_loss.module, stored)
    )
    model = Model(with_loss, traits, layout, torch.device("cpu"))
    return Assembled(model, spec, examples, stored, built.origin, checksum, built.description)


def assemble_without_data(
    source: ModelSource,
    user_loss: Loss | None,
    spec: DataSpec,
    seed: int,
    start: StoredWeights | None = None,
) -> Assembled:
    """For a model whose run is elsewhere or over. It is tried on made-up samples."""
    return assemble(source, user_loss, Dataset(spec, made_up_samples(spec), {}, None), seed, start)


def _own_copy(
    source: ModelSource, built: Built, task: Task, earlier: StoredWeights | None
) -> ModuleWithLoss:
    is_ours, is_adapted = built.origin is not None, bool(source.freeze or source.lora)
    _require_memory(built.module, trains=not is_adapted)
    with blame_input("model.name: the module cannot be copied", "Keep only tensors in it."):
        with_loss = ModuleWithLoss.copy_of(built.module, task, takes_weights=is_ours).cpu().train()
    had_adapters = earlier is not None and any(".lora_" in name for name in earlier.tensors)
    if earlier is not None and not had_adapters:
        load_earlier_run(with_loss.module, earlier)
    if is_adapted:
        with_loss.adapt(partial(source.adapt, built))
        _require_memory(with_loss.module)
    if earlier is not None and had_adapters:
        load_earlier_run(with_loss.module, earlier)
    if is_ours:
        named = with_loss.module.named_parameters()
        with_loss.constants = frozenset(name for name, value in named if not value.requires_grad)
    return with_loss


def _examples(data: Dataset, spec: DataSpec, dtype: torch.dtype) -> SampleStore:
    rows = np.linspace(0, len(data.train) - 1, _PROBE_SAMPLES).astype(np.int64)
    examples = spec.prepare(data.train[rows], dtype)
    return examples if spec.kind == "structured" else examples.in_memory()


def _load(with_loss: ModuleWithLoss, start: StoredWeights) -> None:
    own = {name: value for name, value in start.tensors.items() if not is_of_loss(name)}
    load_weights(with_loss.module, start._replace(tensors=own))
    for name in filter(is_of_loss, start.tensors):
        with blame_input("model.loss: it is not the run's own", "Put the old loss back."):
            with_loss.tensor(name).data.copy_(start.tensors[name])
    for path, value in with_loss.named_parameters():
        if is_of_loss(name_of(path)) and name_of(path) not in start.tensors:
            value.requires_grad_(False)  # whoever stored these weights did not train the loss


def _frozen_tensors(module: nn.Module, traits: Traits) -> dict[str, Tensor]:
    """The parameters that training leaves alone, under each of their names."""
    named = dict(module.named_parameters(remove_duplicate=False))
    changing = {id(named[name]) for name in traits.changed_tensors if name in named}
    return {n: v for n, v in named.items() if not (v.requires_grad or id(v) in changing)}


def _mention_large(frozen: dict[str, Tensor], source: ModelSource) -> None:
    size = sum(value.nbytes for value in frozen.values())
    if size > _LARGE_FROZEN_BYTES and isinstance(source, ModelFunction) and not source.save_frozen:
        logger.warning(
            "The run folder will hold the %s MB of frozen weights twice. To keep only their "
            "checksum, set model.save_frozen = false.",
            f"{size / 1e6:,.0f}",
        )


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
def _materialise(with_loss: ModuleWithLoss, batch: Collated, spec: DataSpec) -> None:
    """Run the module once if that gives it tensors, as it does lazy layers."""

    def shapes(module: nn.Module) -> dict[str, object]:
        found = [*module.named_parameters(), *module.named_buffers()]
        return {name: None if is_lazy(value) else value.shape for name, value in found}

    trial = with_loss.copy()
    with seeded(0, "probe"):
        compatibility.outputs_on(trial, batch, spec)
    if shapes(trial.module) != shapes(with_loss.module):
        compatibility.outputs_on(with_loss, batch, spec)
        with_loss.train()


def _refuse_use_of_the_original(
    with_loss: ModuleWithLoss, examples: SampleStore, module: nn.Module, loss: Loss | None
) -> None:
    """A method that training never calls may name the model as it likes."""
    if not (suspects := set(methods_naming(reachable([module, loss]), module))):
        return
    with seeded(0, "probe"), cProfile.Profile() as profile:
        with_loss.copy().train()(*examples.whole())
    called = {entry.code for entry in profile.getstats()}
    for method in (method for method in suspects if method.__code__ in called):
        raise InputError(
            f"model.name: {method.__qualname__} names the model as an outer variable, and so would "
            "see the original and not the copy that trains. Write `self` there, or pass the model "
            "to its constructor."
        )


def _check_traits(traits: Traits, module: nn.Module, loss: Loss | None) -> None:
    """Report the parts of the user's objects that cannot be trained as expected."""
    objects = reachable([module, loss])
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


def _layout(with_loss: ModuleWithLoss, traits: Traits, dtype: torch.dtype) -> Layout:
    """Lay out what is sent: trainable parameters, buffers, and all else that changes."""
    module, changed = with_loss.module, traits.changed_tensors
    trainable: dict[str, Tensor] = {
        name_of(path): value for path, value in with_loss.named_parameters() if value.requires_grad
    }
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


def _require_memory(module: nn.Module, trains: bool = True) -> None:
    known = [value for value in module.parameters() if not is_lazy(value)]
    needed = sum(
        v.nbytes * (_COPIES_OF_A_WEIGHT if trains and v.requires_grad else 2) for v in known
    )
    what = f"model.name: training {sum(value.numel() for value in known):,} parameters"
    require_memory(needed, what, "Make the model smaller, or freeze more of it.")
