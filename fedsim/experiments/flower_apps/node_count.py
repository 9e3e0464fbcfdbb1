"""How many nodes a Flower app is meant to have.

`flwr run` moves an app's `[tool.flwr.federations]` into the user's Flower configuration, and leaves
it behind in pyproject.toml as comments.
"""

import logging
import os
import re
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from fedsim.core.options import dotted
from fedsim.core.storage.documents import MAX_BYTES, parse, read_document
from fedsim.core.storage.text_files import read_text

logger = logging.getLogger(__name__)

_FLOWERS_DEFAULT = 2
_FEDERATIONS, _CONNECTIONS = "tool.flwr.federations", "superlink"
_COMMENTED_OUT = re.compile(r"(?m)^# [ \t]*\[tool\.flwr\.federations.*(?:\n(?:# .*|[ \t]*$))*")


class NodeCount(NamedTuple):
    count: Any
    origin: str


def find_node_count(project: Path) -> NodeCount:
    """`project` is the app's pyproject.toml."""
    if (count := _count_in(dotted(read_document(project)), _FEDERATIONS)) is not None:
        return NodeCount(count, f"from {project.name}")
    moved = _commented_out(project)
    left_behind = _count_in(moved, _FEDERATIONS)
    file = Path(os.environ.get("FLWR_HOME") or Path.home() / ".flwr") / "config.toml"
    configuration = dotted(read_document(file)) if file.is_file() else {}
    count = _count_in(configuration, _CONNECTIONS, moved.get(f"{_FEDERATIONS}.default"))
    if count is not None:
        if left_behind not in (None, count):
            logger.warning(
                "The app gets the %s nodes that %s now gives it, and not the %s in the comments of "
                "its %s. Set partition.clients to choose.",
                *(count, file, left_behind, project.name),
            )
        return NodeCount(count, f"from {file}")
    if left_behind is not None:
        return NodeCount(left_behind, f"from the lines that Flower commented out in {project.name}")
    logger.warning(
        "Neither %s nor %s gives a number of nodes, so the app gets Flower's default of %s. Set "
        "partition.clients for another number.",
        *(project.name, file, _FLOWERS_DEFAULT),
    )
    return NodeCount(_FLOWERS_DEFAULT, "Flower's default")


def _count_in(values: dict[str, Any], table: str, name: str | None = None) -> Any:
    """That of the named entry of the table, or else of its default entry."""
    name = name or values.get(f"{table}.default")
    return values.get(f"{table}.{name}.options.num-supernodes")


def _commented_out(project: Path) -> dict[str, Any]:
    blocks = "\n".join(_COMMENTED_OUT.findall(read_text(project, MAX_BYTES)))
    with suppress(tomllib.TOMLDecodeError):  # comments may have been edited into anything
        return dotted(parse(re.sub(r"(?m)^# ", "", blocks), project))
    return {}
