"""Whether targets are classes or quantities. Where their values leave it open, the user is asked.

Each source makes its usual choice: by a tensor's type, or by how a column is written. The choice is
checked here, by the values alone, so that the same labels get the same answer from any source.
"""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedsim.core.errors import InputError, abridge
from fedsim.data.spec import DataSpec, TaskName
from fedsim.data.tables.notation import is_date, is_measurement, is_number, parse

FEW_VALUES = 20
"""So many different values can be classes or categories, whatever they look like."""
MOST_CLASSES = 2**20

_VALUES_OF_A_TINY_SET = 5
_MOST_UNUSED_NUMBERS = 1000
_SAMPLES_OF_A_CLASS = 5
_BRACKETED_LIST = re.compile(r"\[.*[, ].*\]|\(.*,.*\)|\{.*,.*\}", re.DOTALL)
_FRACTION = re.compile(r"[.,]\d*[1-9]")
_LIST_SEPARATOR = re.compile(r"\s*[,;|]\s*")
_SAY_WHICH = 'Set data.task = "classification" or "regression".'

Floats = NDArray[np.float64]


def are_whole(values: Floats) -> bool:
    return bool((values == np.rint(values)).all())


def scores_in(written: Sequence[str], task: TaskName | None) -> Floats | None:
    """The labels as numbers, if they are a regression's."""
    if task == "classification":
        return None
    values = {label: parse(label, ".") for label in dict.fromkeys(written)}
    odd = [label for label, value in values.items() if value is None or np.isinf(value)]
    fractions = [value for value in values.values() if value is not None and value % 1 > 0]
    if odd and (task == "regression" or len(fractions) > len(odd)):
        raise InputError(
            f"data.target: a regression takes numbers, and one label is '{odd[0][:30]}'. "
            'Correct it, or set data.task = "classification".'
        )
    scores = None if odd else np.array([values[label] for label in written], np.float64)
    return None if scores is None or (task is None and are_whole(scores)) else scores


def require_learnable(classes: Sequence[str], rows: int, least: int, place: str) -> None:
    """Classes that were read as text must recur, or the column is another than the labels'."""
    if not least <= len(classes) <= max(FEW_VALUES, rows / 2):
        raise InputError(
            f"data.target: {place} has {len(classes):,} different values in {rows:,} rows "
            f"({_some(classes)}), which are no classes to learn. Name another column, or for "
            'numbers set data.task = "regression".'
        )


def require_clear_task(spec: DataSpec, labels: Floats, has_own_loss: bool) -> None:
    """For data whose task the user left out. A loss of her own takes floats as they are."""
    if spec.positions or spec.multi_label or not spec.outputs:
        return
    if spec.classes:
        _refuse_lists(spec.classes)
        _refuse_quantities(spec.classes, labels)
    elif spec.outputs == 1 and not has_own_loss and are_whole(labels):
        values = np.unique(labels)
        if _could_number_classes(values, len(labels)):
            raise InputError(
                f"data.task: the targets are {len(values):,} whole numbers from {values[0]:g} to "
                f"{values[-1]:g}, which could be classes or a quantity. {_SAY_WHICH}"
            )


def _could_number_classes(values: Floats, samples: int) -> bool:
    if len(values) <= FEW_VALUES:
        return 2 <= len(values) <= samples / 2
    counts_up = values[0] in (0, 1) and values[-1] - values[0] + 1 == len(values)
    return counts_up and len(values) * _SAMPLES_OF_A_CLASS <= samples


def _refuse_lists(classes: Sequence[str]) -> None:
    known = set(classes)

    def is_list(label: str) -> bool:
        parts = _LIST_SEPARATOR.split(label)
        joins_classes = len(parts) > 1 and known.issuperset(parts)
        return joins_classes or _BRACKETED_LIST.fullmatch(label) is not None

    if lists := [label for label in classes if is_list(label)]:
        raise InputError(
            f"data.target: the labels are lists, such as {_some(lists)}. For several labels a "
            "sample, give a column of 0 and 1 for each, and model.loss a binary cross-entropy. To "
            'make each different list one class, set data.task = "classification".'
        )


def _refuse_quantities(classes: Sequence[str], labels: Floats) -> None:
    used = [
        classes[label] for label in np.flatnonzero(np.bincount(labels.astype(np.int64))).tolist()
    ]
    numbers = {name: parse(name, ".") for name in used}
    if odd := [name for name, value in numbers.items() if value is None]:
        measured = sum(is_measurement(name) or is_date(name) for name in used)
        has_scores = any(_FRACTION.search(name) for name in used if is_number(name))
        is_doubtful = 2 * measured > len(used) and (has_scores or len(used) > FEW_VALUES)
    else:
        values = np.sort(np.array(list(numbers.values()), np.float64))
        is_doubtful = not _look_like_classes(values, len(classes), len(labels))
    if is_doubtful:
        shown = used if len(used) <= 3 else [*used[:2], "...", used[-1]]
        remedy = f" A regression takes plain numbers, and not {_some(odd)}." * bool(odd)
        raise InputError(
            f"data.task: the targets have {len(used):,} different values in {len(labels):,} "
            f"samples ({', '.join(name[:30] for name in shown)}), and would become "
            f"{len(classes):,} classes. {_SAY_WHICH}{remedy}"
        )


def _look_like_classes(values: Floats, classes: int, samples: int) -> bool:
    """Classes are few and recur, or else they are numbered from 0 or 1 with few gaps."""
    if classes - len(values) > max(_MOST_UNUSED_NUMBERS, len(values)):
        return False
    is_numbered = values[0] in (0, 1) and 2 * len(values) > values[-1]
    if len(values) <= FEW_VALUES:
        recur = len(values) <= max(_VALUES_OF_A_TINY_SET, samples / 2)
        return bool(recur or is_numbered)
    return bool(is_numbered and len(values) <= samples / 2)


def _some(labels: Sequence[str]) -> str:
    return abridge((f"'{label[:30]}'" for label in labels), 3)
