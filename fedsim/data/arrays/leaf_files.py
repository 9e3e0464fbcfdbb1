"""Reading one of LEAF's JSON files."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedsim.core.errors import InputError
from fedsim.core.limits import memory
from fedsim.core.storage.text_files import read_text
from fedsim.data.arrays.layout import Array

SUFFIXES = (".json", ".json.gz")
_LAYOUT = 'Give it "user_data", in which each user has the lists "x" and "y".'
_BYTES_OF_MEMORY_A_BYTE = 12  # Python's floats and lists, beside the text
_TWEET_FIELDS, _TWEET_TEXT = (5, 6), 4


class User(NamedTuple):
    name: str
    place: str
    inputs: Array
    targets: Array
    """Empty if the file has none, as one of new inputs may."""


def read_users(path: Path) -> Iterator[User]:
    """As LEAF's own reader does, this goes by "user_data" alone."""
    try:
        content = json.loads(read_text(path, memory() // _BYTES_OF_MEMORY_A_BYTE))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({error}). Get a fresh copy.") from error
    users = content.get("user_data") if isinstance(content, dict) else None
    if not isinstance(users, dict):
        raise InputError(f"{path} is not in LEAF's layout. {_LAYOUT}")
    for user, own in users.items():
        place = f"{path} (user '{user}')"
        x, y = (own.get("x"), own.get("y", [])) if isinstance(own, dict) else (None, None)
        if not (isinstance(x, list) and isinstance(y, list)):
            raise InputError(f"{place} is not in LEAF's layout. {_LAYOUT}")
        yield User(user, place, _inputs(x, place), _array(y, "y", place))


def _inputs(samples: list[Any], place: str) -> Array:
    """Texts are objects, so that each takes only its own length."""
    if samples and all(map(_is_tweet, samples)):
        samples = [sample[_TWEET_TEXT] for sample in samples]
    if samples and all(isinstance(sample, str) for sample in samples):
        if all(sample.lower().endswith((".jpg", ".jpeg", ".png")) for sample in samples):
            raise InputError(
                f"{place} has the names of images, and not the images. Load them in a "
                "function that returns a Dataset."
            )
        return np.array(samples, object)
    values = _array(samples, "x", place)
    with np.errstate(over="ignore"):  # what is too large is refused later, as not finite
        return values.astype(np.float32) if values.dtype.kind == "f" else values


def _is_tweet(sample: object) -> bool:
    """Sent140 has an id, a date, a query, a user and the text, and in some versions the split."""
    if not isinstance(sample, list) or len(sample) not in _TWEET_FIELDS:
        return False
    return all(isinstance(field, str) for field in sample) and bool(sample[0].isdecimal())


def _array(samples: list[Any], key: str, place: str) -> Array:
    problem = InputError(
        f'the "{key}" of {place} differ in length, or hold null or objects. Correct '
        "them, or read such samples with a function."
    )
    try:
        values = np.array(samples)
    except ValueError as error:
        raise problem from error
    if values.dtype == object:
        raise problem
    return values
