"""A data set's targets, with one numbering of the classes for all its splits."""

import logging
import math
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.core.errors import InputError, abridge
from fedsim.data.class_order import in_order_of, renumbering
from fedsim.data.hub.columns import (
    TOKEN_IDS,
    Columns,
    class_names,
    is_image,
    is_list,
    is_list_of_texts,
    is_text,
)
from fedsim.data.hub.splits import Splits
from fedsim.data.labels import number_classes
from fedsim.data.samples import IGNORE_INDEX
from fedsim.data.source import RawData, Wanted
from fedsim.data.spec import TaskName
from fedsim.data.targets import MOST_CLASSES, scores_in

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Targets:
    values: Any
    """One for each row of all the splits, one split after another."""
    classes: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    """The name of each place, where a target is a row of numbers."""
    multi_label: bool = False

    def naming(self, raw: RawData) -> RawData:
        if not self.columns:
            return raw
        update = {"targets": self.columns, "multi_label": self.multi_label}
        return replace(raw, spec=raw.spec.model_copy(update=update))


def labelled(splits: Splits, target: str) -> Splits:
    """Without a held-out split whose labels are hidden, as those of GLUE's tests are."""
    kept = {}
    for split, rows in splits.items():
        feature = rows.features.get(target)
        blanks = (None, -1) if hasattr(feature, "names") else (None, "")
        if isinstance(getattr(feature, "feature", feature), dict):
            raise InputError(
                f"data.target: '{target}' holds records of several fields. Save a copy with the "
                "one to learn in a column of its own, and name it in data.path."
            )
        values = [None] if feature is None else rows[target][:]
        if not (missing := sum(value in blanks or _is_nan(value) for value in values)):
            kept[split] = rows
        elif missing == len(values) and split != "train":
            logger.warning("data.name: not using the split '%s', which has no labels.", split)
        else:
            raise InputError(
                f"data.target: {missing:,} rows of the split '{split}' have no '{target}'. Save a "
                "copy without them, and name it in data.path."
            )
    return kept


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def written(rows: Any, target: str) -> tuple[str, ...]:
    """Each row's target as text, and so a class by its name."""
    values, names = rows[target][:], class_names(rows.features[target])
    return tuple(names[value] if names else str(value) for value in values)


def read_targets(
    splits: Splits, columns: Columns, task: TaskName | None, wanted: Wanted
) -> Targets:
    assert columns.target is not None
    features, target = splits["train"].features, columns.target
    feature = features[target]
    cells = [rows[target][:] for rows in splits.values()]
    values = list(chain(*cells))
    has_names = class_names(feature) or is_text(feature) or is_list_of_texts(feature)
    if not is_list(feature):
        if is_list_of_texts(features[columns.input]):
            raise InputError(
                f"data.target: '{columns.input}' holds lists of words, which need a tag each, and "
                f"'{target}' has one value a row. Join each list into a text."
            )
        if is_text(feature) and (scores := scores_in(values, task)) is not None:
            return Targets(scores)
        if not has_names:
            return Targets(values)
        if task == "regression":
            return Targets(np.array(values, np.float64)[:, None])
        numbers, classes = _numbered(splits, target, cells, wanted)
        if len(classes) < wanted.least_classes:
            raise InputError(f"data.target: '{target}' has a single class. Name another column.")
        return Targets(numbers, classes)
    if not (has_names or is_list_of_texts(features[columns.input])):
        return _lists_of_numbers(values, columns, features, task)
    if task == "regression":
        raise InputError(
            f"data.task: '{target}' holds lists of labels, which are no regression. Leave it out."
        )
    numbers, classes = _numbered(splits, target, [list(chain(*own)) for own in cells], wanted)
    lengths = np.fromiter(map(len, values), np.int64)
    if _are_tags(splits, columns, lengths):
        return Targets(np.split(numbers, lengths.cumsum()[:-1]), classes)
    indicators = np.zeros((len(values), len(classes)), np.float32)
    indicators[np.arange(len(values)).repeat(lengths), numbers] = 1
    return Targets(indicators, columns=classes, multi_label=True)


def _are_tags(splits: Splits, columns: Columns, lengths: NDArray[np.int64]) -> bool:
    """Whether the lists have a label for each word or token, and not any number for the whole."""
    import pyarrow.compute as pc  # 35 MB, which other data does without

    feature = splits["train"].features[columns.input]
    if not is_list(feature):
        return False
    own = (
        pc.list_value_length(rows.with_format("arrow")[:][columns.input])
        for rows in splits.values()
    )
    differ = np.concatenate([sizes.to_numpy() for sizes in own]) != lengths
    if differ.any() and (is_list_of_texts(feature) or differ.mean() < 0.5):
        raise InputError(
            f"data.target: {differ.sum():,} rows have not one label in '{columns.target}' for each "
            f"item of '{columns.input}'. Correct or remove them."
        )
    return not differ.any()


def _lists_of_numbers(
    values: list[Any], columns: Columns, features: dict[str, Any], task: TaskName | None
) -> Targets:
    """For a text or an image they are a row of numbers. Otherwise their shape and type decide."""
    inputs, item = features[columns.input], features[columns.target or ""].feature
    are_floats = not is_list(item) and getattr(item, "dtype", "").startswith("float")
    is_text_input = is_text(inputs) or (columns.input == TOKEN_IDS and are_floats)
    if not (is_text_input or (is_image(inputs) and not is_list(item))):
        return Targets(values)
    if not is_list(item) and len(set(map(len, values))) == 1:
        rows = np.array(values, np.float64)
        if not np.isfinite(rows).all():
            raise InputError(f"data.target: '{columns.target}' has empty places. Fill them in.")
        names = tuple(map(str, range(rows.shape[1])))
        are_labels = task != "regression" and len(names) > 1 and np.isin(rows, (0, 1)).all()
        if are_labels or task == "regression" or (are_floats and task is None):
            return Targets(rows, columns=names, multi_label=bool(are_labels))
    raise InputError(
        f"data.target: '{columns.target}' holds lists of numbers. If they are several labels, "
        "cast the column to List(ClassLabel), or give a 0 or 1 for each class. If they are "
        'quantities, give each row as many, and set data.task = "regression".'
    )


def _numbered(
    splits: Splits, target: str, cells: list[list[Any]], wanted: Wanted
) -> tuple[NDArray[np.int64], tuple[str, ...]]:
    """A `ClassLabel` keeps its order, unless the model or a fitted specification has another.

    Splits are matched by their classes' names, since each may have numbered its own.
    """
    if first := class_names(splits["train"].features[target]) or _numbers_in(cells):
        each = [class_names(rows.features[target]) or first for rows in splits.values()]
        numbers, classes = _matched_by_name(cells, each)
    else:
        numbers, classes = number_classes(list(map(str, chain(*cells))), "data.target")
    if (spec := wanted.spec) is None:
        order = in_order_of(wanted.model_classes, classes)
    else:
        order = (spec.targets if spec.multi_label else spec.classes) or classes
    return _renumbered(numbers, classes, order), order


def _numbers_in(cells: list[list[Any]]) -> tuple[str, ...]:
    """Tags that have no names are numbered from 0."""
    largest = max((value for value in chain(*cells) if isinstance(value, int)), default=-1)
    return tuple(map(str, range(min(largest + 1, MOST_CLASSES))))


def _matched_by_name(
    columns: list[list[Any]], each: list[tuple[str, ...]]
) -> tuple[NDArray[np.int64], tuple[str, ...]]:
    if any(len(set(names)) < len(names) for names in each):  # ImageNet has two "crane"s
        each = [tuple(map(str, range(len(names)))) for names in each]
    places = {name: place for place, name in enumerate(dict.fromkeys(chain(*each)))}
    numbers = []
    for column, names in zip(columns, each, strict=True):
        known: dict[int | str, int] = {number: places[name] for number, name in enumerate(names)}
        known.update(places.items())
        known[IGNORE_INDEX] = IGNORE_INDEX
        if strays := set(column) - known.keys():
            raise InputError(
                f"data.target: the label {abridge(map(repr, strays), 3)} is none of the classes "
                f"{abridge(names)}. Correct or remove those rows."
            )
        numbers += [known[value] for value in column]
    return np.array(numbers, np.int64), tuple(places)


def _renumbered(
    numbers: NDArray[np.int64], classes: tuple[str, ...], order: tuple[str, ...]
) -> NDArray[np.int64]:
    if classes == order:
        return numbers
    is_scored = numbers != IGNORE_INDEX
    places = renumbering(classes, order, np.unique(numbers[is_scored]))
    return np.where(is_scored, places[numbers * is_scored], numbers)
