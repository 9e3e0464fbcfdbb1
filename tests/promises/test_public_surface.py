"""A name that the manual shows stays. `python THIS_FILE` prints the present ones."""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path

import typer

from fedsim.cli.app import app
from fedsim.cli.listing import families
from fedsim.core.options import Options
from fedsim.experiments.scenario.sections import SECTIONS, STRATEGY, Family, Top

HERE = Path(__file__).parent
MODULES = ("fedsim", "fedsim.attacks", "fedsim.games", "fedsim.experimental")


def python_names():
    return [f"{module}.{name}" for module in MODULES for name in import_module(module).__all__]


def arguments(name, function):
    yield name
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        where = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{place}: "
        yield f"{name}({where}{parameter.name})"


def members(name, cls):
    if cls.__name__ in ("Update", "Aggregate", "Pull", "Game"):
        yield from arguments(name, cls)
    fields = (
        [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )
    for member in {*fields, *vars(cls), *re.findall(r"self\.(\w+) = ", inspect.getsource(cls))} - {
        "model_config"
    }:
        if inspect.isfunction(found := getattr(cls, member, None)) and member[0] != "_":
            yield from arguments(f"{name}.{member}", found)
        elif member[0] != "_":
            yield f"{name}.{member}"


def commands(name, command):
    yield name
    for parameter in command.params:
        yield from (
            f"{name} {flag}"
            for flag in parameter.opts + parameter.secondary_opts
            if flag.startswith("-")
        )
    for inner, found in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {inner}", found)


def keys(prefix, cls):
    return (f"{prefix}{option}" for option in cls.model_fields)


def surface():
    for name in python_names():
        found = getattr(import_module(name.rpartition(".")[0]), name.rpartition(".")[2])
        yield from (
            [name, *members(name, found)] if inspect.isclass(found) else arguments(name, found)
        )
    yield from (
        f"{cls.__module__}.{cls.__name__}" for cls in map(STRATEGY.resolve, STRATEGY.names())
    )
    yield from commands("fedsim", typer.main.get_command(app))
    yield from keys("", Top)
    for name, kind in SECTIONS.items():
        if not isinstance(kind, Family) and issubclass(kind, Options):
            yield from keys(f"[{name}] ", kind)
    for family in families():
        for choice in family.names():
            yield f"[{family.section}] {choice}"
            yield from keys(f"[{family.section}] {choice}: ", family.resolve(choice))


def test_nothing_is_gone_and_nothing_is_added_by_accident():
    assert set(surface()) == set((HERE / "surface.txt").read_text().splitlines())


def test_the_manual_lists_exactly_the_public_names():
    page = (HERE.parent.parent / "docs/reference/python.md").read_text()
    assert sorted(re.findall(r"(?m)^\| `(fedsim\.[\w.]+)", page)) == sorted(python_names())


if __name__ == "__main__":
    print(*sorted(set(surface())), sep="\n")
