"""Refusing a table's columns that would teach a model nothing, or something false."""

import logging
import re

import numpy as np
from numpy.typing import NDArray

from fedsim.core.errors import InputError, abridge
from fedsim.data.tables.notation import is_date, is_measurement, is_number
from fedsim.data.targets import FEW_VALUES, are_whole

logger = logging.getLogger(__name__)

_MANY_CATEGORIES = 1000
_FIRST_ROWS = 1000
_NAME_OF_AN_ID = re.compile(r"(?i:(^|[\W_])id$|^id[\W_])|[a-z]I[dD]$")
_TO_KEEP = "or in data.categorical to give each value an input"


def require_categories(levels: tuple[str, ...], rows: int, place: str) -> None:
    """Each different text of a column becomes an input, which suits only real categories."""
    if len(levels) <= FEW_VALUES:
        return
    count = f"{len(levels):,}"
    if 2 * len(dates := [level for level in levels if is_date(level)]) > len(levels):
        raise InputError(
            f"{place} holds {count} different dates or times ({abridge(dates, 3)}). Write them as "
            f"numbers, such as days or years. Or list the column in data.ignore, {_TO_KEEP}."
        )
    if 2 * len(measured := [level for level in levels if is_measurement(level)]) > len(levels):
        odd = [f"'{level}'" for level in measured if not is_number(level)]
        odd = odd or [f"'{level}'" for level in levels if not is_number(level)]
        raise InputError(
            f"{place} holds {count} different measurements, and some are no plain numbers "
            f"({abridge(odd, 3)}). Write them without units or bounds. Or list the column in "
            f"data.ignore, {_TO_KEEP}."
        )
    if len(levels) > rows / 2:
        raise InputError(
            f"{place} holds {count} different texts ({abridge(levels, 3)}), like names or "
            f"identifiers. List it in data.ignore, {_TO_KEEP}."
        )
    if len(levels) > _MANY_CATEGORIES:
        logger.warning(
            "%s has %s categories, and each becomes an input. List it in data.ignore to drop it, "
            "or in data.categorical if that is meant.",
            place,
            count,
        )


def refuse_identifier(name: str, values: NDArray[np.float64], files: list[int], place: str) -> None:
    """In a file that is sorted by its outcome, a model can read the outcome off a running number.

    `files` has the number of rows of each file, since each may count from the start.
    """
    if len(values) <= FEW_VALUES or not are_whole(values[:_FIRST_ROWS]):
        return
    if _NAME_OF_AN_ID.search(name) and len(np.unique(values)) > FEW_VALUES:
        cause = "is named like an identifier, and holds many whole numbers"
    elif all(map(_is_running, np.split(values, np.cumsum(files)[:-1]))):
        cause = "numbers the rows, as an identifier does"
    else:
        return
    shown = ", ".join(f"{value:.15g}" for value in values[:3])
    raise InputError(
        f"{place} {cause} ({shown}, ...). List it in data.ignore, or in data.numeric if it is a "
        "quantity to learn from."
    )


def _is_running(values: NDArray[np.float64]) -> bool:
    """Whether they count up or down, or would with few gaps if the rows were sorted."""
    first = values[:_FIRST_ROWS]  # which as a rule settle it, at no cost
    if len(np.unique(first)) < len(first):
        return False
    if _are_monotonic(first) and _are_monotonic(values):
        return are_whole(values)
    is_dense = np.ptp(first) < 2 * len(values) and np.ptp(values) < 2 * len(values)
    return bool(is_dense) and len(np.unique(values)) == len(values) and are_whole(values)


def _are_monotonic(values: NDArray[np.float64]) -> bool:
    steps = np.diff(values)
    return bool((steps > 0).all() or (steps < 0).all())
