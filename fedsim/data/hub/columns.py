"""Which of a data set's columns are its inputs and its target, and what each holds."""

from typing import Any, NamedTuple

from fedsim.core.errors import InputError, abridge, suggest
from fedsim.data.lazy.collation import TARGET_KEYS
from fedsim.data.source import Wanted

TOKEN_IDS = "input_ids"

_TARGETS = (*TARGET_KEYS, "y")
_INPUTS = ("text", "image", "img", "x", "tokens", TOKEN_IDS)
_BESIDE_TOKEN_IDS = ("attention_mask", "token_type_ids")
_PROMPT, _COMPLETION = "prompt", "completion"


class Columns(NamedTuple):
    input: str
    companions: tuple[str, ...]
    """What a tokeniser made with the ids, and the model takes with them."""
    target: str | None
    is_answer: bool
    """Whether a language model is to write the target."""


def choose_columns(
    features: dict[str, Any], column: str | None, target: str | None, wanted: Wanted
) -> Columns:
    """`column` and `target` are those that the user named."""
    given = {"data.input": column, "data.target": target, "partition.column": wanted.column}
    for key, name in given.items():
        if name is not None and name not in features:
            raise InputError(f"{key}: there is no column '{name}'. {suggest(name, features)}")
    if column is not None and column == target:
        raise InputError(f"data.target: '{target}' is the input too. Name another column.")
    task = wanted.language_task
    if task in ("next-token", "answer") and {_PROMPT, _COMPLETION} <= features.keys():
        column = column or _PROMPT
        target = target or (_COMPLETION if column == _PROMPT else None)
    is_answer = wanted.has_answers(target is not None)
    taken = (column, target, wanted.column, *_BESIDE_TOKEN_IDS)
    free = [name for name in features if name not in taken]

    def only(key: str, *candidates: list[str]) -> str:
        if (found := next((own[0] for own in candidates if len(own) == 1), None)) is None:
            advice = wanted.advice_without_labels if key == "data.target" else ""
            choice = f"say which column it is. Choose from: {abridge(free, 20)}"
            lack = f"the data has no column for it, only {abridge(features, 20)}"
            raise InputError(f"{key}: {choice if free else lack}.{advice}")
        free.remove(found)
        return found

    named = [name for name in free if name in _TARGETS]
    if target is None and (named or task is None or is_answer):
        with_classes = [name for name in free if class_names(features[name])]
        target = only("data.target", named, with_classes)
    images = [name for name in free if is_image(features[name])]
    usual = [name for name in free if name in _INPUTS]
    named_input = column
    column = column or only("data.input", free, images, usual)
    companions = _companions(features, named_input, wanted) if column == TOKEN_IDS else ()
    return Columns(column, companions, target, is_answer)


def _companions(features: dict[str, Any], named: str | None, wanted: Wanted) -> tuple[str, ...]:
    """A model of the user's own gets the ids alone if she names them as the input."""
    present = tuple(name for name in _BESIDE_TOKEN_IDS if name in features)
    if wanted.spec is not None:
        taken = {form.name for form in wanted.spec.inputs}
        return tuple(name for name in present if name in taken)
    return present if wanted.tokenizer or named is None else ()


def is_list(feature: Any) -> bool:
    return hasattr(feature, "feature")


def is_text(feature: Any) -> bool:
    return not is_list(feature) and getattr(feature, "dtype", "") in ("string", "large_string")


def is_list_of_texts(feature: Any) -> bool:
    return is_list(feature) and is_text(feature.feature)


def is_image(feature: Any) -> bool:
    return type(feature).__name__ == "Image"


def class_names(feature: Any) -> tuple[str, ...]:
    """Those of a `ClassLabel`, or of a list of them."""
    return tuple(getattr(feature.feature if is_list(feature) else feature, "names", ()))
