"""Reading the clients' costs and bounds from a CSV table."""

from pathlib import Path

import numpy as np

from fedsim.data.tables.numbers import DecimalMark, Numbers
from fedsim.data.tables.reading import read_table

from .game import ZERO_EFFORT, Values

TERMS = ("cost", "min_effort", "max_effort")


def read_clients(
    path: Path,
    names: tuple[str, ...],
    decimal: DecimalMark | None,
    how_to_set_decimal: str,
    by_client: bool = False,
) -> list[dict[str, Values]]:
    """The named columns: for each value of a `round` column if there is one, and otherwise once.

    With `by_client` the rows follow the numbers in a `client` column, if there is one.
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
    if by_client and (header := table.match("client")):
        clients = numbers.column(header, "Number the clients from 0, or remove the column.")
        games = [table.by_client(header, clients, rows) for rows in games]
    return [{name: values[rows] for name, values in columns.items()} for rows in games]
