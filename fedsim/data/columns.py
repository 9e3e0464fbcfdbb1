"""A table's column as targets, categories or clients."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from fedsim.core.errors import InputError, abridge
from fedsim.core.notices import FOR_THE_SERVER
from fedsim.core.randomness import Integers
from fedsim.core.storage.text_files import fold
from fedsim.data.labels import Groups, find_labels, number_labels
from fedsim.data.spec import DataSpec
from fedsim.data.tables.notation import is_missing
from fedsim.data.tables.reading import Table

logger = logging.getLogger(__name__)

_TOO_LONG_FOR_A_FLOAT = re.compile(r"[+-]?\d{16,}(\.0+)?")
_CODE = re.compile(r"[+-]?(0\d+(\.\d*)?|\d*\.\d*[1-9]0+|\d+[eE]\d+|[\d.]{17,})")


def drop_rows_without(table: Table, target: str, are_characters: bool = False) -> None:
    """Among characters, a label may be the next one, and so "?" and " " are labels too."""
    if are_characters and table.columns[target].matching(r"(?s)..").any():  # names, after all
        table.columns[target], are_characters = table.columns[target].without_spaces(), False
    cells = table.columns[target]
    missing = cells.among([""]) if are_characters else cells.missing()
    if not cells.are_mostly_numbers() and missing.any():
        codes, spellings = cells.where(missing).distinct()
        missing[missing] = np.array(list(map(_is_blank, spellings)))[codes]
    if missing.all():
        raise InputError(f"data.target: column '{target}' of {table.path} is empty. Fill it in.")
    if missing.any():
        lines = abridge(table.lines[missing].tolist())
        logger.warning(
            "%s: leaving out the rows with no '%s' (%s %s).", table.path, target, table.unit, lines
        )
        table.keep(~missing)


def require_clients(table: Table, column: str) -> None:
    if (is_empty := table.columns[column].without_spaces().among([""])).any():
        place = table.place(column, int(is_empty.argmax()))
        raise InputError(f"{place}: the row belongs to no client. Fill in the cell.")


def client_numbers(table: Table, column: str) -> Groups:
    codes, spellings = table.columns[column].without_spaces().distinct()
    owners, clients = number_labels(codes, spellings, place := _place(table, column))
    if len(clients) < len(spellings):
        owner_of = owners[np.unique(codes, return_index=True)[1]]
        pairs = zip(spellings, (clients[owner] for owner in owner_of), strict=True)
        merged = [f"'{spelling}' for '{name}'" for spelling, name in pairs if spelling != name]
        logger.warning(
            "%s: taking %s. If they are different clients, rename one.", place, abridge(merged, 3)
        )
    return Groups(owners, tuple(clients))


def categories_of(table: Table, column: str) -> tuple[Integers, tuple[str, ...]]:
    """Each row's category, counted from 1 and 0 if it has none; and the categories."""
    codes, spellings = table.columns[column].distinct()
    spellings = ["" if _is_blank(spelling) else spelling for spelling in spellings]
    codes, labels = number_labels(codes, spellings, _place(table, column))
    is_named = np.array(list(map(bool, labels)))
    return (is_named.cumsum() * is_named)[codes], tuple(filter(None, labels))


def known_codes(table: Table, spec: DataSpec) -> list[Integers]:
    """Number the rows' categories as `categories_of` does, but by those of `spec`."""
    named = ((name, levels) for name, levels in spec.categories.items() if levels)
    return [_known_categories_of(table, table.find(name), levels) for name, levels in named]


def _known_categories_of(table: Table, column: str, known: tuple[str, ...]) -> Integers:
    codes, spellings = table.columns[column].distinct()
    places = find_labels(spellings, known, _place(table, column))
    if new := [s for s, at in zip(spellings, places, strict=True) if at < 0 and not _is_blank(s)]:
        logger.warning(
            "%s: '%s' has the unknown categories %s, which count as empty.",
            table.path,
            column,
            abridge(sorted(new)),
            extra={FOR_THE_SERVER: f"unknown categories in its column '{column}' count as empty"},
        )
    return places[codes] + 1


def classes_of(
    table: Table, column: str, values: NDArray[np.float64] | None, known: Collection[str] = ()
) -> tuple[Integers, tuple[str, ...]]:
    """Each row's label, and the classes. Those of a column with `values` are named by them."""
    codes, spellings = table.columns[column].distinct()
    if values is not None:
        firsts = values[np.unique(codes, return_index=True)[1]]
        spellings = _names_of_numbers(spellings, firsts.tolist(), known)
    return number_labels(codes, spellings, _place(table, column), are_classes=True)


def _names_of_numbers(
    spellings: list[str], values: list[float], known: Collection[str]
) -> list[str]:
    """A code, such as 007 or 1.10, keeps its spelling where its value would not tell it apart."""
    usual = [f"{value:.15g}" for value in values]
    exact = [s if _CODE.fullmatch(s) else name for s, name in zip(spellings, usual, strict=True)]
    collisions = defaultdict(set)
    for name, code in zip(usual, exact, strict=True):
        collisions[name].add(code)
    return [
        spelling
        if spelling in known or _TOO_LONG_FOR_A_FLOAT.fullmatch(spelling)
        else (code if len(collisions[name]) > 1 else name)
        for spelling, name, code in zip(spellings, usual, exact, strict=True)
    ]


def _is_blank(cell: str) -> bool:
    """Among text, "none" and "-" may be real categories."""
    return is_missing(cell) and fold(cell) not in ("none", "-")


def _place(table: Table, column: str) -> str:
    return f"{table.path}, column '{column}'"
