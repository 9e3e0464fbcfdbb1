"""The `[record]` section."""

import logging
from collections.abc import Callable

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
    truth: bool = False
    """Also keep the clients' samples and labels, apart from the updates, for scoring attacks."""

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
            return dict.fromkeys(self.rounds, listed)
        waiting, plan = set(listed), {}
        for round in range(1, rounds + 1) if self.rounds is None else self.rounds:
            cohort = np.asarray(online(round))
            trained = cohort[np.flatnonzero(federation.sizes.numpy()[cohort])].tolist()
            if chosen := (waiting if self.rounds is None else listed).intersection(trained):
                plan[round] = chosen
            waiting -= chosen
            if not waiting and self.rounds is None:
                break
        if not plan:
            first = (self.rounds or [1])[0]
            present = abridge(np.asarray(online(first)))
            raise InputError(
                "record: this would record nothing, since none of these clients trains in those "
                f"rounds. Round {first} has client {present}; list one of them, or leave "
                "record.rounds or record.clients out."
            )
        if waiting and self.clients is not None:
            logger.warning(
                "Client %s will not train in a recorded round.", abridge(sorted(waiting))
            )
        if idle := sorted(set(self.rounds or []) - set(plan)):
            logger.warning(
                "record.rounds has no effect in round %s: no client to record trains then.",
                abridge(idle),
            )
        return plan
