"""Reading one cell as a number, with either decimal mark."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Literal

DecimalMark = Literal[".", ","]

MISSING = frozenset(["", "-", "--", "?", "n/a", "#n/a", "na", "nan", "null", "none"])
# Spreadsheets use a true minus sign, and some group digits with a curly apostrophe.
_TYPOGRAPHY = {"\u2212": "-", "\u2013": "-", "\u2019": "'", "\uff0e": "."}
_ACCOUNTING_NEGATIVE = re.compile(r"^\((.+)\)$|^(.+)-$")
_DIGITS = r"[+-]?[.,]?\d[\d.,]*+"
# A bound such as "<0.5", or a number and its unit, such as "110.1 kg" and "37°C".
_MEASUREMENT = re.compile(rf"(?:[<>≤≥~≈]=?\s*)?{_DIGITS}(?:\s*[^\d\s][^\d]{{0,14}}\d?)?")
_MONTH = r"[^\W\d]{3,9}\.?"
_DATE = re.compile(
    rf"\d{{1,4}}([-/.])\d\d?\1\d{{1,4}}\b|\d{{4}}-\d\d$|\d\d?:\d\d"
    rf"|\d\d?\.?[ -]{_MONTH}[ -]\d{{2,4}}\b|{_MONTH} (?:\d\d?,? )?(?:19|20)\d\d\b"
)
_CURRENCY = re.compile(r"\s*[$€£¥]\s*")


def _pattern(mark: str, grouping: str) -> re.Pattern[str]:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{grouping}' ]\d{{3}})+)"
    return re.compile(rf"[+-]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?", re.ASCII)


_NUMBER = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def is_missing(cell: str) -> bool:
    return cell.casefold() in MISSING


def parse(cell: str, mark: DecimalMark) -> float | None:
    """The number in `cell` if `mark` is the decimal mark; None if it then holds none."""
    if _NUMBER[mark].fullmatch(cell) is None:
        cell = "".join(map(_plain_character, cell))
        cell = _ACCOUNTING_NEGATIVE.sub(r"-\1\2", _CURRENCY.sub("", cell, count=1))
        if cell.endswith("%"):
            percent = parse(cell[:-1].rstrip(), mark)
            return None if percent is None else percent / 100
        if _NUMBER[mark].fullmatch(cell) is None:
            return None
    grouping = "," if mark == "." else "."
    return float(cell.replace(grouping, "").replace(" ", "").replace("'", "").replace(mark, "."))


def _plain_character(character: str) -> str:
    if character.isspace():
        return " "
    if character.isdecimal():
        return str(int(character))
    return _TYPOGRAPHY.get(character, character)


def is_number(cell: str) -> bool:
    return parse(cell, ".") is not None or parse(cell, ",") is not None


def is_measurement(cell: str) -> bool:
    return _MEASUREMENT.fullmatch(cell) is not None


def is_date(cell: str) -> bool:
    """Whether it begins as a date or a time of day does."""
    return _DATE.match(cell) is not None


def are_mostly_numbers(cells: Iterable[str]) -> bool:
    filled = Counter(cell for cell in cells if not is_missing(cell))
    return 2 * sum(count for cell, count in filled.items() if is_number(cell)) > filled.total()
