"""The scenario reference, written from the classes that check scenarios.

`python -m fedsim.experiments.scenario.reference` prints docs/reference/scenario-keys.md.
"""

import inspect
import json
from collections.abc import Iterable
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from fedsim.core.options import Options
from fedsim.experiments.scenario.sections import SECTIONS, Family, Top

_TYPE_WORDS = {int: "integer", float: "number", str: "text", bool: "true or false", Path: "path"}
_BOUNDS = {"gt": ">", "ge": ">=", "lt": "<", "le": "<="}


class OptionRow(NamedTuple):
    name: str
    values: str
    default: str
    meaning: str


def option_rows(cls: type[Options]) -> list[OptionRow]:
    return [
        OptionRow(
            name,
            _values(info.annotation, info.metadata),
            _default(info),
            " ".join((info.description or "").split()),
        )
        for name, info in cls.model_fields.items()
    ]


def description(cls: type[Options]) -> str:
    return inspect.cleandoc(cls.__doc__ or "")


def _default(info: FieldInfo) -> str:
    if info.is_required():
        return "required"
    default = info.get_default(call_default_factory=True)
    return "" if default is None else json.dumps(default, default=str)


def _values(annotation: Any, constraints: Iterable[Any] = ()) -> str:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _values(parts[0], [*parts[1:], *constraints])
    if origin in (Union, UnionType):
        return " or ".join(_values(part, constraints) for part in parts if part is not NoneType)
    if origin is Literal:
        return ", ".join(map(json.dumps, parts))
    if origin is dict or (isinstance(annotation, type) and issubclass(annotation, Options)):
        return "table"
    if origin in (list, tuple):
        return f"list of {_values(parts[0])}"
    bounds = [
        f" {sign} {getattr(constraint, name)}"
        for name, sign in _BOUNDS.items()
        for constraint in constraints
        if getattr(constraint, name, None) is not None
    ]
    return _TYPE_WORDS.get(annotation, "value") + ",".join(bounds)


def _table(rows: list[OptionRow]) -> list[str]:
    if not rows:
        return []
    lines = ["| Key | Values | Default | Meaning |", "|---|---|---|---|"]
    for name, values, default, meaning in rows:
        shown = f"`{default}`" if default not in ("", "required") else default
        cells = (f"`{name}`", values, shown, meaning)
        lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return [*lines, ""]


def _family(family: Family) -> list[str]:
    choices = {name: family.resolve(name) for name in family.names()}
    rows = {name: option_rows(cls) for name, cls in choices.items()}
    common = [row for row in rows[family.default] if all(row in own for own in rows.values())]
    if family.functions is not None:
        choices["file.py:function"] = family.functions
        rows["file.py:function"] = option_rows(family.functions)
    lines = [
        f'`{family.selector}` chooses one of the following; the default is `"{family.default}"`.',
        "",
    ]
    if common:
        lines += ["All of them take:", "", *_table(common)]
    for name, cls in choices.items():
        lines += [f'### `{family.selector} = "{name}"`', "", description(cls), ""]
        lines += _table([row for row in rows[name] if row not in common])
    return lines


def markdown() -> str:
    lines = [
        "# Scenario keys",
        "",
        "Look up any key of a scenario here, with its values and its default. For example,",
        "`fedsim run --set client.lr=0.05` sets the key `lr` of the section `[client]`, and",
        "`fedsim list client` prints that section in the terminal.",
        "",
        "<!-- `make docs` writes this page from the code. -->",
        "",
        "## Before the first section",
        "",
        *_table(option_rows(Top)),
    ]
    for name, kind in SECTIONS.items():
        lines += [f"## `[{name}]`", ""]
        if isinstance(kind, Family):
            lines += _family(kind)
        else:
            lines += [description(kind), "", *_table(option_rows(kind))]
    return "\n".join(lines)


if __name__ == "__main__":
    print(markdown(), end="")
