"""Logs with a line of JSON for each thing that is about to be done."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedsim.core.storage.atomic import write_atomically


def append_entry(path: Path, entry: dict[str, Any]) -> None:
    """It is on disk when this returns."""
    with path.open("a") as file:
        file.write(json.dumps(entry) + "\n")
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def whole_lines(path: Path) -> Iterator[list[str]]:
    """A line cut short is of something never done. It is dropped once the others are accepted."""
    text = path.read_text() if path.exists() else ""
    whole = text[: text.rfind("\n") + 1]
    yield whole.splitlines()
    if whole != text:
        write_atomically(path, whole)
