"""Numbering text labels, such as classes and client names."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from fedsim.randomness import Integers
from fedsim.storage.text_files import fold


def number_labels(labels: Sequence[str]) -> tuple[Integers, tuple[str, ...]]:
    """Each label's number, and the distinct labels: numbers by value, then text by alphabet.

    Spellings of one label, such as "Cat" and "cat" or "1" and "1.0", are named by the commonest.
    """
    keys = {spelling: _key(spelling) for spelling, _ in Counter(labels).most_common()}
    names = {key: spelling for spelling, key in reversed(keys.items())}
    numbers = {key: number for number, key in enumerate(sorted(names))}
    codes = np.array([numbers[keys[label]] for label in labels], dtype=np.int64)
    return codes, tuple(names[key] for key in numbers)


def find_labels(labels: Sequence[str], known: Sequence[str]) -> Integers:
    """Each label's place among the known ones, whatever its spelling; -1 if it has none."""
    places = {_key(label): place for place, label in enumerate(known)}
    return np.array([places.get(_key(label), -1) for label in labels], dtype=np.int64)


def _key(label: str) -> tuple[float, str]:
    if label.isascii() and label.isdigit():
        return int(label), ""  # exact, however long an identifier is
    try:
        value = math.nan if "_" in label else float(label)
    except ValueError:
        value = math.nan
    return (value, "") if math.isfinite(value) else (math.inf, fold(label).rstrip(".") or label)
