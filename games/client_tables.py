"""Reading the clients' costs and bounds from a CSV table."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedsim.data.columns import client_numbers
from fedsim.data.tables.numbers import DecimalMark, Numbers
from fedsim.data.tables.reading import read_table

from .game import ZERO_EFFORT, Values

TERMS = ("cost", "min_effort", "max_effort")


class Clients(NamedTuple):
    names: list[int] | list[str]
    columns: dict[str, Values]


def read_clients(
    path: Path,
    names: tuple[str, ...],
    decimal: DecimalMark | None,
    how_to_set_decimal: str,
    are_numbered: bool = False,
) -> list[Clients]:
    """The named columns: for each value of a `round` column if there is one, and otherwise once.

    The rows are sorted by a `client` column, if there is one. Where the clients `are_numbered`
    already, as a scenario's are, it must count them from 0.
    """
    table = read_table(path)
    numbers = Numbers(table, decimal, how_to_set_decimal)
    by_round = any(name.casefold() == "round" for name in table.columns)
    headers = {name: table.find(name) for name in (*names, *(["round"] if by_round else []))}
    columns = {name: numbers.column(header) for name, header in headers.items()}

    for name, values in columns.items():
        reason = f"; {ZERO_EFFORT}" if name == "min_effort" else ""
        table.require(headers[name], values > 0, f"a number above zero{reason}")
    ordered = columns["max_effort"] >= columns["min_effort"]
    table.require(headers["max_effort"], ordered, "at least min_effort")
    rounds = columns.pop("round", np.ones(len(table.lines)))
    count = len(np.unique(rounds))
    if by_round:
        known = np.isin(rounds, np.arange(1, count + 1))
        table.require(headers["round"], known, "one of 1, 2, 3 and so on, without gaps")
    games = [np.flatnonzero(rounds == round) for round in range(1, count + 1)]
    header = table.match("client")
    labels: list[list[int] | list[str]] = [list(range(len(rows))) for rows in games]
    if header and are_numbered:
        clients = numbers.column(header, "Number the clients from 0, or remove the column.")
        games = [table.by_client(header, clients, rows) for rows in games]
    elif header:
        owners, called = client_numbers(table, header)
        firsts = np.unique([rounds, owners], axis=1, return_index=True)[1]
        is_first = np.isin(np.arange(len(owners)), firsts)
        table.require(header, is_first, "a client that no other row of its game has")
        games = [rows[np.argsort(owners[rows])] for rows in games]
        labels = [_as_numbers([called[owner] for owner in owners[rows]]) for rows in games]
    return [
        Clients(own, {name: values[rows] for name, values in columns.items()})
        for own, rows in zip(labels, games, strict=True)
    ]


def _as_numbers(names: list[str]) -> list[int] | list[str]:
    are_numbers = all(re.fullmatch(r"0|[1-9][0-9]{0,14}", name) for name in names)
    return [int(name) for name in names] if are_numbers else names
