"""Reading TOML and JSON within limits of size and nesting, and writing JSON."""

import json
import math
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fedsim.core.errors import InputError
from fedsim.core.storage.atomic import write_atomically
from fedsim.core.storage.formats import FORMAT
from fedsim.core.storage.text_files import read_text

MAX_BYTES = 64 * 2**20
_MAX_DEPTH = 32


def parse(text: str, where: object, loads: Callable[[str], Any] = tomllib.loads) -> Any:
    """Parse, and refuse deep nesting. The caller reports syntax errors, with its own remedy."""
    try:
        level = [values := loads(text)]
        for _ in range(_MAX_DEPTH + 1):
            nested = (part for part in level if isinstance(part, dict | list))
            level = [
                v for part in nested for v in (part.values() if isinstance(part, dict) else part)
            ]
        if not level:
            return values
    except RecursionError:
        pass
    raise InputError(f"{where} nests more than {_MAX_DEPTH} lists or tables. Flatten it.")


def read_document(path: Path) -> dict[str, Any]:
    try:
        loads = json.loads if path.suffix == ".json" else tomllib.loads
        return dict(parse(read_text(path, MAX_BYTES), path, loads))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}). Restore it from a copy.") from error


def read_versioned(path: Path) -> dict[str, Any]:
    """Read a document whose `format` gives the version of the folder that it lies in."""
    values = read_document(path)
    if (version := values.get("format")) not in range(1, FORMAT + 1):
        raise InputError(
            f"{path.parent} has format {version}, and this fedsim reads 1 to {FORMAT}. "
            "Upgrade fedsim."
        )
    return values


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    write_atomically(path, json.dumps(json_safe(values), indent=2, ensure_ascii=False) + "\n")


def json_safe(value: Any) -> Any:
    """JSON has no NaN or infinity; null stands for them."""
    if isinstance(value, Mapping):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list):
        return [json_safe(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
