"""TOML and JSON that people write or hand on, within limits of size and nesting."""

import json
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fedsim.core.errors import InputError
from fedsim.core.storage.text_files import read_text

MOST_BYTES = 64 * 2**20
_DEEPEST = 32


def parse(text: str, where: object, loads: Callable[[str], Any] = tomllib.loads) -> Any:
    """A mistake of syntax is left to the caller, who knows the remedy."""
    try:
        level = [values := loads(text)]
        for _ in range(_DEEPEST + 1):
            nested = (part for part in level if isinstance(part, dict | list))
            level = [
                v for part in nested for v in (part.values() if isinstance(part, dict) else part)
            ]
        if not level:
            return values
    except RecursionError:
        pass
    raise InputError(f"{where} nests more than {_DEEPEST} lists or tables. Flatten it.")


def read_document(path: Path, remedy: str = "Restore it from a copy.") -> dict[str, Any]:
    try:
        loads = json.loads if path.suffix == ".json" else tomllib.loads
        return dict(parse(read_text(path, MOST_BYTES), path, loads))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}). {remedy}") from error
