"""`data.name = "leaf"`."""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from pydantic import PositiveInt

from fedsim.core.errors import InputError
from fedsim.core.limits import require_memory
from fedsim.data.arrays.leaf_files import SUFFIXES, read_users
from fedsim.data.labels import label_order
from fedsim.data.source import RawData, Wanted
from fedsim.data.sources.arrays import ArraySource, Part, by_split, with_clients
from fedsim.data.sources.text import TextSplit, TextTable
from fedsim.data.split_files import data_files

_COPIES_WHILE_READING = 3
_OF_NUMBERS, _OF_TEXTS = ("shape", "channels", "token_ids"), ("length", "words")


class Leaf(ArraySource):
    """The JSON files of LEAF (Caldas et al. 2018), with a client for each user.

    The samples are numbers, as in FEMNIST, or texts, as in Shakespeare and Sent140.
    """

    length: PositiveInt | None = None
    """Tokens a text. Left out: all its characters if the target is the next one, or 128 words."""
    words: PositiveInt | None = None
    """The size of the vocabulary. Left out: 20,000."""

    defaults: ClassVar[dict[str, dict[str, Any]]] = {"partition": {"kind": "column"}}

    def load(self, wanted: Wanted) -> RawData:
        if wanted.column not in (None, "client"):
            raise InputError(
                "partition.column: the users of LEAF's files are the clients. Remove it."
            )
        parts = by_split(self._read(), self.path)
        has_texts = parts[0].inputs.dtype == object
        for option in _OF_NUMBERS if has_texts else _OF_TEXTS:
            if getattr(self, option):
                kind = "texts" if has_texts else "numbers"
                raise InputError(
                    f"data.{option}: the samples are {kind}, which have none. Remove it."
                )
        if has_texts:
            return with_clients(self._of_texts(parts, wanted), parts, wanted)
        return self.of_parts(parts, wanted)

    def _read(self) -> list[Part]:
        """By user, so that neither the order of the keys nor the division into files matters."""
        nested = self.path / "data"  # where LEAF's scripts write
        root = nested if (nested / "train").is_dir() else self.path
        parts: dict[tuple[str, str], Part] = {}
        homes: dict[tuple[str, str], Path] = {}
        for file in data_files(root, SUFFIXES):
            for user, place, inputs, targets in read_users(file.path):
                part = Part(place, file.split or "train", inputs, targets, [user] * len(inputs))
                if (home := homes.setdefault((part.split, user), file.path)) != file.path:
                    raise InputError(
                        f"data.path: the user '{user}' is in both {home} and {file.path}. Remove "
                        "the copy, or put the files in the folders train and test."
                    )
                parts[part.split, user] = part
            size = _COPIES_WHILE_READING * sum(part.inputs.nbytes for part in parts.values())
            require_memory(size, f"data.path: {self.path}", "Use a part of it.")
        return [parts[key] for key in sorted(parts, key=lambda key: label_order(key[1]))]

    def _of_texts(self, parts: list[Part], wanted: Wanted) -> RawData:
        for part in parts:
            if part.inputs.dtype != object or part.targets.ndim > 1:
                raise InputError(
                    f"data.path: {part.place} does not have texts with one label each, as "
                    f"{parts[0].place} has. Read such samples with a function."
                )
        splits = []
        for split in ("train", "test", "validation"):
            own = [part for part in parts if part.split == split]
            texts = tuple(text for part in own for text in part.inputs)
            splits.append(TextSplit(texts, tuple(str(y) for part in own for y in part.targets)))
        lengths = set(map(len, splits[0].texts))
        # Windows of one length, each with the character that follows it.
        are_windows = len(lengths) == 1 and parts[0].targets.dtype == np.dtype("U1")
        options: dict[str, Any] = (
            {"tokens": "characters", "length": max(lengths)} if are_windows else {}
        )
        options |= {name: value for name in _OF_TEXTS if (value := getattr(self, name))}
        options |= {"task": self.task or ("classification" if are_windows else None)}
        return TextTable(path=self.path, **options).of_texts(splits, wanted)
