"""`fedsim list`."""

from collections.abc import Callable
from importlib.metadata import entry_points
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedsim.core import user_code
from fedsim.core.errors import InputError, suggest
from fedsim.core.options import Options
from fedsim.experiments.scenario.bundled import bundled_scenarios, headline
from fedsim.experiments.scenario.reference import description, option_rows
from fedsim.experiments.scenario.sections import FAMILIES, SECTIONS, STRATEGY, Family
from fedsim.federation.requirements import Requirements
from fedsim.federation.strategy import Strategy

_OTHERS = "others"
# In the order of the listing. A strategy is of the last kind that fits it.
_KINDS: dict[str, Callable[[Requirements], bool]] = {
    "one shared model": lambda needs: True,
    "robust aggregation of single updates": lambda needs: needs.single_updates,
    "personalised": lambda needs: needs.has_personal_models or needs.keeps_a_part,
    "a model for each client, held by the server": lambda needs: needs.own_models,
    "client selection": lambda needs: needs.selects_cohort,
    "asynchronous": lambda needs: needs.is_asynchronous,
    _OTHERS: lambda needs: False,
}


def families() -> list[Family]:
    return [*FAMILIES, *(entry.load() for entry in entry_points(group="fedsim.listings"))]


def show(name: str | None) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 120
    if name is None:
        _print_scenarios(console)
        for family in families():
            _print_family(console, family)
        console.print(
            "`fedsim list NAME` shows the options of one of these, or of a section such as privacy."
        )
    else:
        _print_one(console, name)


def _print_one(console: Console, name: str) -> None:
    scenarios = bundled_scenarios()
    choices = {choice: family for family in families() for choice in family.names()}
    groups = {**SECTIONS, **{family.title.lower(): family for family in families()}}
    prefix = name.partition(":")[0]
    if serving := [
        family for family in families() if prefix in family.prefixed and _is_for(family, name)
    ]:
        for family in serving:
            _print_options(
                console, f'{family.key} = "{prefix}:NAME"', family.resolve(f"{prefix}:NAME")
            )
    elif name in choices or ":" in name:
        family = choices.get(name, STRATEGY)
        resolved = user_code.anchor(name, Path.cwd()) if user_code.is_reference(name) else name
        _print_options(console, f'{family.key} = "{name}"', family.resolve(resolved))
    elif name in scenarios:
        print(scenarios[name].read_text(encoding="utf-8"), end="")
    elif name == "scenarios":
        _print_scenarios(console)
    elif isinstance(kind := groups.get(name), Family):
        _print_family(console, kind)
    elif kind is not None:
        _print_options(console, f"[{name}]", kind)
    else:
        hint = suggest(name, [*choices, *scenarios, *groups, "scenarios"])
        raise InputError(f"Nothing is called '{name}'. {hint}")


def _is_for(family: Family, name: str) -> bool:
    """ "flwr:" also names Flower's strategies."""
    return family.section != "partition" or name.endswith((":NAME", "Partitioner"))


def _print_scenarios(console: Console) -> None:
    lines = [(name, headline(path)) for name, path in bundled_scenarios().items()]
    _print_pairs(console, "Scenarios (fedsim run NAME)", lines)


def _print_family(console: Console, family: Family) -> None:
    groups: dict[str, list[tuple[str, str]]] = {kind: [] for kind in ("", *_KINDS)}
    for name in family.names():
        groups[_kind(name) if family is STRATEGY else ""].append((name, _first_line(family, name)))
    if family is STRATEGY:
        groups[_OTHERS].append(
            ("flwr:NAME", "One of Flower's, such as flwr:Krum or flwr:FedMedian.")
        )
    for kind, lines in groups.items():
        if lines:
            _print_pairs(
                console, f"{family.title} ({family.key})" + f": {kind}" * bool(kind), lines
            )


def _kind(name: str) -> str:
    try:
        strategy = STRATEGY.resolve(name).model_construct()
        assert isinstance(strategy, Strategy)
        needs = Requirements.of(strategy)
        return next(kind for kind, holds in reversed(_KINDS.items()) if holds(needs))
    except Exception:  # a package's strategy may fail to load, or need options
        return _OTHERS


def _first_line(family: Family, name: str) -> str:
    try:
        return description(family.resolve(name)).partition("\n")[0]
    except InputError as error:
        return str(error)


def _print_options(console: Console, heading: str, cls: type[Options]) -> None:
    console.print(Text(heading, style="bold"), "", description(cls), "", sep="\n")
    lines = [
        (
            f"{row.name} = {row.default}" if row.default else row.name,
            f"{row.meaning} ({row.values})",
        )
        for row in option_rows(cls)
    ]
    lines += [(key, "") for key in cls.option_names() if key not in cls.model_fields]
    _print_pairs(console, "Options" if lines else "It has no options.", lines)


def _print_pairs(console: Console, heading: str, pairs: list[tuple[str, str]]) -> None:
    table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    table.add_column(no_wrap=True, style="cyan")
    for pair in pairs:
        table.add_row(*map(Text, pair))
    console.print(Text(heading, style="bold"))
    console.print(table)
    console.print()
