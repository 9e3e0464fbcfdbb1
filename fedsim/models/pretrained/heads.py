"""Which of transformers' heads a checkpoint gets for the data, and what its outputs are called."""

from collections.abc import Collection
from typing import Any, Literal

from fedsim.core.errors import InputError, abridge
from fedsim.core.storage.text_files import fold
from fedsim.data.class_order import in_order_of
from fedsim.data.spec import DataSpec
from fedsim.data.tokenizer import LanguageTask

Task = Literal["classification", "language-model"]

LANGUAGE_HEADS: dict[LanguageTask, str] = {
    "next-token": "CausalLM",
    "masked-tokens": "MaskedLM",
    "answer": "Seq2SeqLM",
}
"""Each head is named as it is in `AutoModelFor...`."""

_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "MTModel")
_MASKED_MODELS = ("ForMaskedLM", "ForPreTraining")
_MOST_TAGS = 1000


def generates(config: Any) -> bool:
    """Whether the checkpoint was made to write text, as GPT-2 and T5 were."""
    return _is_one_of(_GENERATORS, config)


def language_task(library: Any, config: Any) -> LanguageTask:
    """What this architecture does as a language model."""
    if config.is_encoder_decoder:
        return "answer"
    sees_both_ways = type(config) in library.MODEL_FOR_MASKED_LM_MAPPING and not generates(config)
    return "masked-tokens" if sees_both_ways else "next-token"


def head_for(library: Any, config: Any, spec: DataSpec, task: Task | None) -> str:
    if spec.kind in ("table", "tensor") or spec.vocabulary:
        raise InputError(
            "model.name: a Hugging Face model takes images, or texts or token ids for its own "
            'tokeniser. For this data use "mlp", or a model of your own.'
        )
    if spec.kind == "image" or not spec.positions:
        if task == "language-model":
            raise InputError(
                "model.task: a language model needs a target for each token, and this data has "
                'one a sample. Give it texts, or set model.task = "classification".'
            )
        return "ImageClassification" if spec.kind == "image" else "SequenceClassification"
    if spec.next_token or task == "language-model" or (not task and _targets_are_ids(config, spec)):
        return LANGUAGE_HEADS[language_task(library, config)]
    return "TokenClassification"


def classes_of(config: Any) -> tuple[str, ...]:
    """The names of the checkpoint's outputs; none if they are placeholders or not all different."""
    names = tuple(str(name) for _, name in sorted(config.id2label.items()))
    are_placeholders = all(name == f"LABEL_{number}" for number, name in enumerate(names))
    return () if are_placeholders or len(set(names)) < len(names) else names


def name_outputs(config: Any, spec: DataSpec) -> None:
    """A head keeps its names if the data has the same ones, or only numbers as many classes."""
    names, known = spec.classes or spec.targets, classes_of(config)
    numbers = list(map(str, range(len(known))))
    if list(map(fold, names)) not in (list(map(fold, known)), numbers):
        config.id2label = dict(enumerate(names))
        config.label2id = {name: number for number, name in enumerate(names)}
    if spec.classes:
        config.problem_type = "single_label_classification"
    elif spec.multi_label:
        config.problem_type = "multi_label_classification"
    elif spec.target_name is None:  # with the labels in hand, the model would choose its own loss
        config.problem_type = "regression"


def differs_from(checkpoint: Any, module: Any) -> bool:
    """Whether the checkpoint's configuration would build, read or name this head wrongly."""
    config, kind = module.config, type(module).__name__
    is_renamed = classes_of(checkpoint) not in ((), classes_of(config))
    # A decoder finds a text's last token by the padding.
    needs_padding = kind.endswith("SequenceClassification") and (
        getattr(checkpoint, "pad_token_id", None) != config.pad_token_id
    )
    return bool(checkpoint.num_labels != config.num_labels or is_renamed or needs_padding)


def classifier_layers(module: Any, stored: Collection[str] | None) -> tuple[str, ...]:
    """If it is a classifier of transformers: its head's layers, which LoRA trains in full.

    A run that has begun trains those whose copies it has `stored`.
    """
    if not _is_classifier(module):
        return ()
    body = set(module.base_model.modules())
    return tuple(
        name
        for name, layer in module.named_modules()
        if layer not in body and list(layer.parameters(recurse=False))
        if stored is None or any(f".{name}.modules_to_save." in key for key in stored)
    )


def require_same_order(module: Any, spec: DataSpec) -> None:
    """For a user's own classifier, which is built only after the data's classes are numbered."""
    outputs = classes_of(module.config) if _is_classifier(module) else ()
    if in_order_of(outputs, spec.classes)[: len(spec.classes)] != spec.classes:
        raise InputError(
            f"model.name: its outputs are {abridge(outputs, 10)}, and the data numbers its classes "
            f"as {abridge(spec.classes, 10)}. Save the model with save_pretrained, and set "
            'model.name = "hf:FOLDER", so that the data is numbered as the model is.'
        )


def _is_classifier(module: Any) -> bool:
    has_body = getattr(module, "base_model", module) is not module
    return has_body and type(module).__name__.endswith("Classification")


def _targets_are_ids(config: Any, spec: DataSpec) -> bool:
    """A masked model is also the usual start of a tagger, which has far fewer tags than words."""
    if not all(map(str.isdecimal, spec.classes)):
        return False
    if _is_one_of(_MASKED_MODELS, config):
        return len(spec.classes) > min(_MOST_TAGS, config.vocab_size / 2)
    return generates(config)


def _is_one_of(kinds: tuple[str, ...], config: Any) -> bool:
    return any(name.endswith(kinds) for name in config.architectures or [])
