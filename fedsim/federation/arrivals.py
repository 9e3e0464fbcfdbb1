"""The clients at work in an asynchronous round, whether they are simulated or real."""

import heapq
from abc import ABC, abstractmethod
from dataclasses import replace
from itertools import count

from fedsim.federation.in_flight import Flight, InFlight, flights_of, report_of
from fedsim.federation.messages import CLIENT_SECONDS
from fedsim.federation.rounds import Responses


class Arrivals(ABC):
    @abstractmethod
    def __len__(self) -> int:
        """How many clients are at work, counting those of earlier rounds."""

    @abstractmethod
    def submit(self, client: int) -> None:
        """Set a client of the round's assignment to work."""

    @abstractmethod
    def next_arrival(self, has_alternative: bool) -> bool:
        """Wait for the next thing to happen, and say whether it brought an accepted update.

        With `has_alternative` the round can go on without those at work, if they are late.
        """

    @abstractmethod
    def responses(self) -> Responses:
        """Those that have arrived in this round."""


class SimulatedArrivals(Arrivals):
    """Who trains in a round does not depend on the times, so all have `trained` at its start."""

    def __init__(self, before: InFlight, trained: Responses, round: int, deadline: float) -> None:
        self._round, self._deadline, self._attachments = round, deadline, trained.attachments
        self._trained = {f.client: f for r in trained.reports for f in flights_of(r, round)}
        self._now, self._ties = before.seconds, count()
        self._at_work = [(flight.arrival, next(self._ties), flight) for flight in before.flights]
        self._arrived: list[Flight] = []

    def __len__(self) -> int:
        return len(self._at_work)

    def submit(self, client: int) -> None:
        flight = self._trained[client]
        due = self._now + min(flight.work[CLIENT_SECONDS], self._deadline)
        heapq.heappush(self._at_work, (due, next(self._ties), replace(flight, arrival=due)))

    def next_arrival(self, has_alternative: bool) -> bool:
        self._now, _, flight = heapq.heappop(self._at_work)
        self._arrived.append(flight)
        return flight.accepted

    def responses(self) -> Responses:
        report = replace(report_of(self._arrived, self._round), attachments=self._attachments)
        left = tuple(flight for _, _, flight in sorted(self._at_work))
        return Responses([report], in_flight=InFlight(self._now, left))
