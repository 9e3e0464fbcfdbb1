"""Reading a user's graph: two clients a line, and optionally a weight."""

import re
from pathlib import Path

from fedsim import InputError
from fedsim.core.storage.text_files import read_text
from fedsim.data.tables.notation import parse

_SEPARATOR = r"(?:\s*[,;|]\s*|\s+)"
_LINK = re.compile(rf"(\d+)(?:\.0+)?{_SEPARATOR}(\d+)(?:\.0+)?(?:{_SEPARATOR}(.+))?")
_WEIGHT_TOO_EARLY = re.compile(
    rf"(?i)weight({_SEPARATOR}\w+){{2}}|\w+{_SEPARATOR}weight{_SEPARATOR}\w+"
)
_NETWORKX_WEIGHT = re.compile(r"\{(?:'weight': ([^,}]+))?\}")


def read_edge_list(path: Path, clients: int) -> dict[tuple[int, int], float | None]:
    """Each link, lower client first, with its weight if the file gives one."""
    links: dict[tuple[int, int], float | None] = {}
    for number, raw in enumerate(read_text(path).split("\n"), start=1):
        line = raw.partition("#")[0].replace('"', "").strip().strip(",; \t")
        found, place = _LINK.fullmatch(line), f"strategy.edges: {path}, line {number}"
        if not line or (found is None and not links and not re.match(r"-?\d+\W", line + " ")):
            if _WEIGHT_TOO_EARLY.fullmatch(line):
                raise InputError(f"{place}: the weight must come third. Move that column.")
            continue  # blank, or a title or header
        if found is None:
            raise InputError(
                f"{place}: cannot read '{line}'. Write two clients' numbers, as '0 1'."
            )
        low, high = sorted((int(found[1]), int(found[2])))
        if high >= clients or low == high:
            raise InputError(
                f"{place}: a link joins two different clients from 0 to {clients - 1}."
            )
        weight = _weight(found[3] or "", place)
        if links and (weight is None) != (next(iter(links.values())) is None):
            raise InputError(f"{place}: only some links have a weight. Give all or none.")
        if links.setdefault((low, high), weight) != weight:
            raise InputError(f"{place}: this link already has another weight. Keep one of them.")
    if not links:
        raise InputError(f"strategy.edges: {path} has no links. Write one a line, as '0 1'.")
    return links


def _weight(text: str, place: str) -> float | None:
    if networkx := _NETWORKX_WEIGHT.fullmatch(text):
        text = networkx[1] or ""
    if not text:
        return None
    weight = parse(text, "," if "," in text else ".")
    if weight is None or not 0 <= weight < float("inf"):
        raise InputError(f"{place}: '{text}' is no weight. Give a number that is not negative.")
    return weight
