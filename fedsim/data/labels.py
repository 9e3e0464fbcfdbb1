"""Numbering text labels, such as classes, categories and client names."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from fedsim.core.errors import abridge
from fedsim.core.randomness import Integers
from fedsim.core.storage.text_files import fold

logger = logging.getLogger(__name__)

_WHOLE_NUMBER = re.compile(r"\+?(-?(?:0|[1-9]\d*))(?:\.0+)?")
_NO_NUMBER = Decimal("Infinity")


def number_classes(labels: Sequence[str], place: str) -> tuple[Integers, tuple[str, ...]]:
    """Each label's number, and the classes. Notices cite `place`."""
    spellings: dict[str, int] = {}
    codes = np.array([spellings.setdefault(label, len(spellings)) for label in labels], np.int64)
    return number_labels(codes, list(spellings), place, are_classes=True)


def number_labels(
    codes: Integers, spellings: Sequence[str], place: str, are_classes: bool = False
) -> tuple[Integers, tuple[str, ...]]:
    """Renumber `codes`, places among `spellings`: numbers by value, then text by the alphabet.

    Spellings of one label, such as "Cat" and "cat", are named by the commonest. Numbers are codes,
    so "01", "1" and "1.0" differ; but as classes the last two do not.
    """
    keys = [_key(spelling, are_classes) for spelling in spellings]
    by_frequency = np.argsort(-np.bincount(codes, minlength=len(keys)), kind="stable")
    names = {keys[code]: spellings[code] for code in reversed(by_frequency)}
    numbers = {key: number for number, key in enumerate(sorted(names))}
    labels = tuple(names[key] for key in numbers)
    warn_of_equal_numbers(labels, place)
    return np.array([numbers[key] for key in keys], np.int64)[codes], labels


class Groups(NamedTuple):
    """The values of the column that names each sample's client."""

    numbers: Integers
    """For each sample, the number of its value."""
    names: tuple[str, ...] = ()

    def find(self, given: Sequence[Any]) -> Integers:
        """The number of each of these values; -1 for None, and for one that no sample has."""
        numbers = {name: number for number, name in enumerate(self.names)}
        values = (value.item() if hasattr(value, "item") else value for value in given)
        return np.array([-1 if v is None else numbers.get(str(v), -1) for v in values], np.int64)


def numbered_clients(given: Sequence[Any]) -> Groups:
    """Each sample's client, from values of any type. Different values are different clients."""
    values = [value.item() if hasattr(value, "item") else value for value in given]
    names = list(map({value: str(value) for value in values}.__getitem__, values))
    clients = sorted(set(names), key=label_order)
    warn_of_equal_numbers(clients, "partition.column")
    numbers = {name: number for number, name in enumerate(clients)}
    return Groups(np.array([numbers[name] for name in names], np.int64), tuple(clients))


def warn_of_equal_numbers(labels: Sequence[str], place: str) -> None:
    by_value = defaultdict(list)
    for label in labels:
        by_value[_value(label)].append(repr(label))
    by_value.pop(_NO_NUMBER, None)
    if alike := [" and ".join(group[:4]) for group in by_value.values() if len(group) > 1]:
        logger.warning(
            "%s: %s are kept apart, though equal as numbers. If they are the same, write them so.",
            place,
            abridge(alike, 3),
        )


def find_labels(labels: Sequence[str], known: Sequence[str], place: str) -> Integers:
    """Each label's place among the known ones; -1 if it has none.

    A number that is not there as it is written finds the one of its value, if there is but one.
    """
    places = {_key(label): code for code, label in enumerate(known)}
    by_value = defaultdict(list)
    for code, label in enumerate(known):
        by_value[_value(label)].append(code)
    codes, guesses = [], []
    for label in labels:
        code = places.get(_key(label), -1)
        if code < 0 and (value := _value(label)) != _NO_NUMBER:
            # Stored specifications name a numeric class by its first 15 digits.
            rounded = places.get(_key(f"{float(value):.15g}"), -1)
            code = by_value[value][0] if len(by_value[value]) == 1 else rounded
            if code >= 0 and _key(label, True) != _key(known[code], True):
                guesses.append(f"'{label}' for '{known[code]}'")
        codes.append(code)
    if guesses:
        logger.warning("%s: taking %s.", place, abridge(guesses, 3))
    return np.array(codes, np.int64)


def label_order(label: str) -> tuple[Decimal, str, str]:
    """Sorts labels as `number_labels` does, and takes no two for the same."""
    return *_key(label), label


def _key(label: str, is_class: bool = False) -> tuple[Decimal, str]:
    text = fold(label).rstrip(".") or label
    if is_class and (whole := _WHOLE_NUMBER.fullmatch(text)):
        text = whole[1].replace("-0", "0")
    return _value(text), text


def _value(label: str) -> Decimal:
    """A label's value as a number, which is exact however long an identifier is."""
    try:
        is_number = "_" not in label and (label.isdecimal() or math.isfinite(float(label)))
        return Decimal(label) if is_number else _NO_NUMBER
    except (ValueError, ArithmeticError):
        return _NO_NUMBER
