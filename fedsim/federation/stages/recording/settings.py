"""The `[record]` section."""

import logging
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from fedsim.core.errors import InputError, abridge
from fedsim.core.options import Options
from fedsim.core.randomness import Integers
from fedsim.federation.strategy import Federation

logger = logging.getLogger(__name__)


class RecordSettings(Options):
    """Updates to keep for `fedsim attack`. Nothing is kept unless the section is present."""

    rounds: list[PositiveInt] | None = None
    """Left out: each listed client's first participation."""
    clients: list[NonNegativeInt] | None = None
    """Left out: the whole cohort."""
    most_clients: PositiveInt | None = None
    """Record at most so many clients: those that take part first."""
    last: bool | None = None
    """Without `rounds`: also record each of these clients' last participation."""
    participations: PositiveInt | None = None
    """Without `rounds`: record up to so many of each client's participations, evenly spaced from
    its first to its last."""
    truth: bool = False
    """Also keep the clients' samples and labels, apart from the updates, for scoring attacks."""

    def unused_options(self) -> dict[str, str]:
        if self.rounds:
            return dict.fromkeys(("last", "participations"), "record.rounds lists the rounds")
        return {"last": "record.participations takes its place"} if self.participations else {}

    def plan(
        self, federation: Federation, online: Callable[[int], Integers | None], rounds: int
    ) -> dict[int, set[int]]:
        """The clients to record in each round."""
        population = len(federation.sizes)
        if (self.clients and max(self.clients) >= population) or max(self.rounds or [0]) > rounds:
            raise InputError(
                f"record: there are clients 0 to {population - 1} and rounds 1 to {rounds}. List "
                "only those."
            )
        listed = set(range(population) if self.clients is None else self.clients)
        if online(1) is None:
            if self.rounds is None or not listed:
                raise InputError(
                    "record.rounds: under this strategy it is not known beforehand who trains "
                    "when. List the rounds in which to record those that do."
                )
            return {round: set(sorted(listed)[: self.most_clients]) for round in self.rounds}

        def trained(round: int) -> set[int]:
            cohort = np.asarray(online(round))
            return listed & set(cohort[np.flatnonzero(federation.sizes.numpy()[cohort])].tolist())

        most = self.most_clients or len(listed)
        if self.rounds is None:
            plan = _first_participations(trained, range(1, rounds + 1), most)
        else:
            first_ones = _first_participations(trained, self.rounds, most)
            taken = set().union(*first_ones.values())
            plan = {round: chosen for round in self.rounds if (chosen := trained(round) & taken)}
        taken = set().union(*plan.values())
        if self.rounds is None and (count := self.participations or 1 + bool(self.last)) > 1:
            plan = _spread({n: trained(n) & taken for n in range(1, rounds + 1)}, count)
        if not plan:
            first = (self.rounds or [1])[0]
            present = abridge(np.asarray(online(first)))
            raise InputError(
                "record: this would record nothing, since none of these clients trains in those "
                f"rounds. Round {first} has client {present}; list one of them, or leave "
                "record.rounds or record.clients out."
            )
        if (waiting := listed - taken) and self.clients is not None and len(taken) < most:
            logger.warning(
                "Client %s will not train in a recorded round.", abridge(sorted(waiting))
            )
        if idle := sorted(set(self.rounds or []) - set(plan)):
            logger.warning(
                "record.rounds has no effect in round %s: no client to record trains then.",
                abridge(idle),
            )
        return plan


def evenly_spaced(rounds: Sequence[int], most: int) -> list[int]:
    """At most so many of them, from the first to the last."""
    places = np.linspace(0, len(rounds) - 1, min(most, len(rounds))).round()
    return [rounds[int(place)] for place in places]


def _spread(cohorts: dict[int, set[int]], count: int) -> dict[int, set[int]]:
    rounds_of: dict[int, list[int]] = {}
    for round, cohort in cohorts.items():
        for client in cohort:
            rounds_of.setdefault(client, []).append(round)
    plan: dict[int, set[int]] = {}
    for client, rounds in rounds_of.items():
        for round in evenly_spaced(rounds, count):
            plan.setdefault(round, set()).add(client)
    return plan


def _first_participations(
    trained: Callable[[int], set[int]], rounds: Iterable[int], most: int
) -> dict[int, set[int]]:
    plan: dict[int, set[int]] = {}
    seen: set[int] = set()
    for round in rounds:
        if new := set(sorted(trained(round) - seen)[: most - len(seen)]):
            plan[round] = new
            seen |= new
        if len(seen) == most:
            break
    return plan
