"""Updates that simulated clients have computed, and that have yet to reach the server."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedsim.core.randomness import Integers
from fedsim.core.tensor_groups import flatten, group
from fedsim.federation.messages import Report
from fedsim.training.layout import Buffers


@dataclass(frozen=True)
class Flight:
    """One client's row of a `Report`. One that was not accepted has no tensors."""

    client: int
    size: int
    accepted: bool
    late: bool
    round: int
    """The round in which the client downloaded the model."""
    work: dict[str, float]
    logs: dict[str, float]
    tensors: dict[str, Tensor]
    arrival: float = 0.0

    def detached(self) -> "Flight":
        """With memory of its own, so that a slow client does not hold on to its whole batch."""
        return replace(self, tensors={name: row.clone() for name, row in self.tensors.items()})


def flights_of(report: Report, round: int) -> list[Flight]:
    stacks = flatten(single=report.singles)
    stacks |= {} if report.own_floats is None else {"floats": report.own_floats}
    stacks["integers"] = report.buffers.integers.expand(int(report.accepted.sum()), -1)
    sent = (dict(zip(stacks, rows, strict=True)) for rows in zip(*stacks.values(), strict=True))
    work, logs = ({n: v.tolist() for n, v in own.items()} for own in (report.work, report.logs))
    roster = report.clients, report.sizes, report.accepted, report.late
    return [
        Flight(
            *(client, size, accepted, late, round),
            work={name: values[row] for name, values in work.items()},
            logs={name: values[row] for name, values in logs.items()},
            tensors=next(sent) if accepted else {},
        )
        for row, (client, size, accepted, late) in enumerate(
            zip(*(array.tolist() for array in roster), strict=True)
        )
    ]


def report_of(flights: Sequence[Flight], round: int) -> Report:
    """As they arrive in `round`, in the order of their clients."""
    flights = sorted(flights, key=lambda flight: flight.client)
    sent = [flight.tensors for flight in flights if flight.accepted]
    stacks = {name: torch.stack([own[name] for own in sent]) for name in (sent[0] if sent else ())}

    def columns(rows: list[dict[str, float]]) -> dict[str, Tensor]:
        names = rows[0] if rows else ()
        return {n: torch.tensor([row[n] for row in rows], dtype=torch.float64) for n in names}

    integers = stacks["integers"].amax(dim=0) if sent else torch.empty(0, dtype=torch.int64)
    return Report(
        clients=np.array([flight.client for flight in flights], np.int64),
        sizes=np.array([flight.size for flight in flights], np.int64),
        accepted=np.array([flight.accepted for flight in flights], np.bool_),
        late=np.array([flight.late for flight in flights], np.bool_),
        work=columns([flight.work for flight in flights]),
        logs=columns([flight.logs for flight in flights]),
        means={},
        singles=group(stacks, "single"),
        buffers=Buffers(torch.zeros(()), integers),
        attachments={},
        own_floats=stacks.get("floats"),
        staleness=np.array([round - flight.round for flight in flights], np.int64),
    )


@dataclass(frozen=True)
class InFlight:
    seconds: float = 0.0
    """The simulated time."""
    flights: tuple[Flight, ...] = ()
    """In the order in which they will arrive."""

    @property
    def clients(self) -> Integers:
        return np.array([flight.client for flight in self.flights], np.int64)

    def detaching(self, round: int) -> "InFlight":
        """With memory of their own for the flights of this round."""
        flights = (f.detached() if f.round == round else f for f in self.flights)
        return replace(self, flights=tuple(flights))

    def to_tensors(self) -> dict[str, Tensor]:
        if not self.flights:
            return (
                {"seconds": torch.tensor(self.seconds, dtype=torch.float64)} if self.seconds else {}
            )
        integers = [f.tensors["integers"] for f in self.flights if f.accepted]
        return flatten(report=report_of(self.flights, 0).to_tensors()) | {
            "seconds": torch.tensor(self.seconds, dtype=torch.float64),
            "clients": torch.from_numpy(self.clients),
            "rounds": torch.tensor([flight.round for flight in self.flights]),
            "arrivals": torch.tensor([f.arrival for f in self.flights], dtype=torch.float64),
            "integers": torch.stack(integers) if integers else torch.empty(0),
        }

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "InFlight":
        if "clients" not in tensors:
            return cls(float(tensors.get("seconds", 0)))
        stored = {f.client: f for f in flights_of(Report.from_tensors(group(tensors, "report")), 0)}
        columns = (tensors[name].tolist() for name in ("clients", "rounds", "arrivals"))
        flights = [
            replace(stored[client], round=round, arrival=arrival)
            for client, round, arrival in zip(*columns, strict=True)
        ]
        for flight, row in zip(
            (f for f in flights if f.accepted), tensors["integers"], strict=True
        ):
            flight.tensors["integers"] = row
        return cls(float(tensors["seconds"]), tuple(flights))
