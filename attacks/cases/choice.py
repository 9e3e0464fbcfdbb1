"""Which of a run's recorded updates an attack takes."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from fedsim.core.errors import InputError, abridge
from fedsim.experiments.run_folder import RunFolder
from fedsim.federation.stages.recording.store import recorded

from .case import Case
from .cohort_sum import summed
from .recorded import RecordedRun

Rounds = str | Iterable[int]
"""Round numbers, or a text such as "1-20", "1,5,9" or "all"."""

_RANGE = re.compile(r"(\d{1,9})(?:\s*[-\u2013]\s*(\d{1,9}))?")


@dataclass(frozen=True)
class Series:
    """The recorded rounds of one client, or of one cohort whose updates are summed."""

    clients: tuple[int, ...]
    rounds: list[int]

    def cases(self, run: RecordedRun) -> Iterator[Case]:
        for round in self.rounds:
            each = [run.case(round, client) for client in self.clients]
            yield summed(each) if len(each) > 1 else each[0]


def chosen_series(
    path: Path,
    round: int | None = None,
    rounds: Rounds | None = None,
    client: int | None = None,
    cohort_sum: bool = False,
) -> list[Series]:
    if round is not None and rounds is not None:
        raise InputError("--round and --rounds exclude each other. Give one of them.")
    if cohort_sum and client is not None:
        raise InputError("--sum takes all the recorded clients of a round. Leave --client out.")
    is_wanted = _among(rounds if round is None else [round])
    if kept := min(path.glob("updates/*/update.toml"), default=None):
        raise InputError(
            f"{path} is a Flower app's run, so only you know its model and its settings. Fill "
            f"them in, in {kept}, and attack that file."
        )
    if not (everything := recorded(RunFolder.existing(path).path)):
        raise InputError(
            f"{path} has no recorded update. Run the scenario with a [record] section, as "
            "with --set 'record.clients=[0]' --set record.truth=true."
        )
    matching = [(r, c) for r, c in everything if is_wanted(r) and client in (None, c)]
    if not matching:
        raise InputError(f"{path} has no such recorded update. Choose from: {_flags(everything)}.")
    groups = _cohorts(matching) if cohort_sum else [(r, (c,)) for r, c in matching]
    by_clients: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for number, clients in groups:
        by_clients[clients].append(number)
    return [Series(*pair) for pair in by_clients.items()]


def only_series(path: Path, found: list[Series], combines_rounds: bool) -> Series:
    """The one that a reconstruction takes."""
    first = found[0]
    if len(found) == 1 and (combines_rounds or len(first.rounds) == 1):
        return first
    if len(first.clients) > 1:
        rounds = abridge(sorted(round for series in found for round in series.rounds))
        others = "their cohorts differ" if len(found) > 1 else "--rounds combines them"
        raise InputError(f"{path} has updates of round {rounds}; {others}. Choose with --round.")
    if combines_rounds:
        clients = abridge(series.clients[0] for series in found)
        raise InputError(f"{path} has updates of client {clients}. Choose one with --client.")
    updates = sorted((round, series.clients[0]) for series in found for round in series.rounds)
    raise InputError(
        f"{path} has several recorded updates. Combine one client's with --rounds all, or choose "
        f"from: {_flags(updates)}."
    )


def unseen_by_the_server(run: RunFolder, every_series: list[Series]) -> list[str]:
    """A caveat, if secure aggregation hid these updates in a larger sum."""
    if not is_secure(run):
        return []
    cohorts = {row["round"]: row["cohort"] for row in run.read_metrics()}
    if all(len(own.clients) >= cohorts.get(r, 0) for own in every_series for r in own.rounds):
        return []
    return [
        "This is more than the run's server saw: secure aggregation showed it only the sum of each "
        "whole cohort. To test that defence, record with record.rounds and without record.clients, "
        "and give --sum."
    ]


def is_secure(run: RunFolder) -> bool:
    return bool(run.read_scenario().get("server", {}).get("secure_aggregation"))


def _among(rounds: Rounds | None) -> Callable[[int], bool]:
    if not isinstance(rounds, str):
        return (lambda _: True) if rounds is None else set(rounds).__contains__
    if rounds.strip().lower() == "all":
        return lambda _: True
    ranges = []
    for part in rounds.split(","):
        found = _RANGE.fullmatch(part.strip())
        if not found or not (own := range(int(found[1]), int(found[2] or found[1]) + 1)):
            raise InputError(f"--rounds: '{part:.40}' names no rounds. Write 1-20, 1,5,9 or all.")
        ranges.append(own)
    return lambda round: any(round in own for own in ranges)


def _cohorts(updates: list[tuple[int, int]]) -> list[tuple[int, tuple[int, ...]]]:
    by_round: dict[int, list[int]] = defaultdict(list)
    for round, client in updates:
        by_round[round].append(client)
    if not (cohorts := [(round, tuple(own)) for round, own in by_round.items() if len(own) > 1]):
        raise InputError(
            f"--sum: round {updates[0][0]} has one recorded update. Record the whole cohort, with "
            "record.rounds and without record.clients."
        )
    return cohorts


def _flags(updates: list[tuple[int, int]]) -> str:
    return abridge(f"--round {round} --client {client}" for round, client in updates)
