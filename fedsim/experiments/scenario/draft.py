"""A scenario as it was written and overridden, before it is checked."""

import copy
import datetime
import logging
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedsim.core.errors import InputError, suggest
from fedsim.core.storage import documents
from fedsim.core.storage.text_files import read_text
from fedsim.experiments.scenario.bundled import DEFAULT, bundled_scenarios

logger = logging.getLogger(__name__)

ScenarioSource = str | os.PathLike[str] | Mapping[str, Any] | None
FLOWER_APP, FLOWER_PROJECT = "flower_app", "pyproject.toml"
"""The section that stands for a Flower app, and the file that makes a folder one."""


@dataclass
class Draft:
    values: dict[str, Any]
    name: str
    file: Path | None = None
    text: str = ""
    overridden: set[str] = field(default_factory=set)
    from_file: Collection[str] = ()
    """Overridden keys whose values stand elsewhere in the file, as in its `[sweep]`."""
    _mentioned: set[str] = field(default_factory=set)

    @classmethod
    def read(cls, source: "ScenarioSource | Draft") -> "Draft":
        """From a file, a bundled name, a mapping or an app's folder; from nothing, the demo."""
        if isinstance(source, Draft):
            return copy.deepcopy(source)
        if isinstance(source, Mapping):
            return cls(_plain(source), "scenario")
        if source is not None and (app := Path(source).expanduser() / FLOWER_PROJECT).is_file():
            folder = app.parent.resolve()
            return cls({FLOWER_APP: {"path": str(folder)}}, folder.name, app)
        file = _find(DEFAULT if source is None else os.fspath(source))
        # Text copied from a web page brings no-break spaces, which TOML allows only in quotes.
        is_bundled = file in bundled_scenarios().values()
        text = read_text(file, documents.MAX_BYTES, "utf-8" if is_bundled else None)
        text = re.sub(r"(?m)^[^\"'\n]*", lambda m: m[0].replace("\xa0", " "), text)
        if not text.strip():
            raise InputError(f"{file} is empty. `fedsim init` writes one to start from.")
        try:
            return cls(documents.parse(text, file), file.stem, file, text)
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{file}: {error}. {_syntax_hint(text, str(error))}") from error

    def override(self, key: str, value: Any) -> None:
        """Set a dotted key; None puts it back to its default."""
        *tables, last = key.split(".")
        place = self.values
        for depth, table in enumerate(tables, start=1):
            if depth > 1 and value is not None and not isinstance(place.get(table), dict):
                place[table] = {}  # an option that takes a table in place of a number
            place = place.get(table, {}) if value is None else place.setdefault(table, {})
            if not isinstance(place, dict):
                raise InputError(f"{key}: '{'.'.join(tables[:depth])}' has no keys. Set it whole.")
        if value is None:
            place.pop(last, None)
        else:
            place[last] = _plain(value)
        self.overridden.add(key)

    def mention(self, notice: str) -> None:
        """Log a notice once, however often the draft is checked."""
        if notice not in self._mentioned:
            self._mentioned.add(notice)
            logger.warning("%s", notice)

    def is_overridden(self, key: str) -> bool:
        return any(f"{key}.".startswith(f"{changed}.") for changed in self.overridden)

    def folder_for(self, key: str) -> Path:
        """What a relative path under `key` is relative to."""
        typed = self.is_overridden(key) and key not in self.from_file
        return Path.cwd() if self.file is None or typed else self.file.parent

    def locate(self, error: InputError) -> InputError:
        """An error that starts with a key of the file, with the file and line put before it."""
        key = str(error).partition(": ")[0]
        if self.file is None or self.is_overridden(key) or not re.fullmatch(r"[\w.-]+", key):
            return error
        table = ""
        for number, line in enumerate(self.text.split("\n"), start=1):
            found = ""
            if header := re.match(r"\s*\[\s*([\w.-]+)\s*\]", line):
                found = table = header[1]
            elif assignment := re.match(r"\s*([\w.-]+)\s*=", line):
                found = f"{table}.{assignment[1]}".lstrip(".")
            if found == key:
                return InputError(f"{self.file}, line {number}: {error}")
        return error


def parse_override(text: str) -> tuple[str, Any]:
    """KEY=VALUE, where VALUE is TOML or a bare string, and nothing means the default."""
    key, equals, written = (part.strip() for part in text.partition("="))
    if not equals or not all(key.split(".")):
        raise InputError(f"--set {text}: expected KEY=VALUE, for example --set client.lr=0.1")
    try:
        value = documents.parse(f"value = {written}", f"--set {key}")["value"]
    except tomllib.TOMLDecodeError:
        return key, written or None
    is_text = isinstance(value, datetime.date | datetime.time) or (
        "#" in written and not isinstance(value, str | list | dict)
    )
    return key, written if is_text else value


def parse_grid(text: str) -> tuple[str, list[Any]]:
    """KEY=A,B,C. A comma inside brackets or quotes belongs to its value."""
    key, equals, written = text.partition("=")
    try:
        values = documents.parse(f"values = [{written}]", f"--over {key}")["values"]
    except tomllib.TOMLDecodeError:
        parts = re.findall(r"""(?:"[^"]*"|\[[^]]*]|[^,])+""", written)
        values = [parse_override(f"key={part}")[1] for part in parts]
    if not equals or not values or None in values or not all(key.strip().split(".")):
        raise InputError(f"--over {text}: expected KEY=A,B,C, for example --over client.lr=0.1,0.3")
    return key.strip(), values


def _find(name: str) -> Path:
    path, bundled = Path(name).expanduser(), bundled_scenarios()
    if path.is_file():
        return path
    if name in bundled:
        return bundled[name]
    if path.is_dir():
        raise InputError(
            f"{path} is a folder. Name a scenario file, or the folder of a Flower app with its "
            f"{FLOWER_PROJECT}; or continue a run with `fedsim resume`."
        )
    nearby = [str(file) for file in path.parent.glob("*.toml")]
    hint = suggest(name, [*bundled, *nearby])
    raise InputError(f"There is no scenario file or bundled scenario '{name}'. {hint}")


def _syntax_hint(text: str, error: str) -> str:
    found = re.search(r"line (\d+)", error)
    line = text.split("\n")[int(found[1]) - 1] if found else ""
    if "Cannot" in error:
        return "Give each key and each section only once."
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return 'Replace the curly quotes with straight ones (").'
    if "\\" in line:
        return "Write a path with / or in single quotes."
    if re.search(r"=\s*\d+,\d", line):
        return "Write numbers with a decimal point and no commas."
    return 'Write key = value, with text in quotes ("mlp") and true or false in lower case.'


def _plain(value: Any) -> Any:
    """Python's and NumPy's values as the ones that TOML has."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else copy.copy(value)
