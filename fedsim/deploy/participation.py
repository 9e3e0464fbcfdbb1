"""A device's part in one run: its node, and the terms that its owner holds the run to."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path

from flwr.app import RecordDict

from fedsim.core.errors import RefusalError
from fedsim.core.notices import FOR_THE_SERVER
from fedsim.core.storage.atomic import write_atomically
from fedsim.data.dataset import checksum
from fedsim.deploy import run_rows
from fedsim.deploy.device_ledger import DeviceLedger, RoundCost
from fedsim.deploy.installed_app import InstalledApp
from fedsim.deploy.run_rows import RunRows
from fedsim.deploy.stored_states import StoredStates
from fedsim.federation.messages import Assignment
from fedsim.federation.node.node import Node
from fedsim.federation.node.setup import NodeSetup
from fedsim.federation.stages.recording.recorder import recorded_clients
from fedsim.runtimes.superlink.device_settings import DeviceSettings
from fedsim.runtimes.superlink.enrolment import Enrolment, RunTerms

logger = logging.getLogger(__name__)

_IDLE_PER_LOOK = 20  # so that looking for new files takes a twentieth of the time at most


class DataWatch:
    """Whether the data's files have changed since the run's samples were chosen."""

    def __init__(self, data: Path, stamp: int) -> None:
        self._data, self._stamp, self._has_changed, self._next_look = data, stamp, False, 0.0

    def has_changed(self) -> bool:
        if not self._has_changed and (started := time.monotonic()) >= self._next_look:
            self._has_changed = run_rows.stamp_of(self._data) != self._stamp
            self._next_look = started + _IDLE_PER_LOOK * (time.monotonic() - started)
        return self._has_changed


@dataclass(frozen=True)
class Participation:
    app: InstalledApp
    terms: RunTerms
    settings: DeviceSettings
    clients: list[int]
    node: Node
    size: int
    cost: RoundCost
    recorded_rounds: set[int]

    @classmethod
    def of(
        cls,
        app: InstalledApp,
        enrolment: Enrolment,
        settings: DeviceSettings,
        folder: Path,
        rows: RunRows | None,
    ) -> "Participation":
        """`folder` has this run's files. Without `rows`, it uses all the data that there is."""
        setup = app.setup(enrolment, settings, folder, rows.choose if rows else dict)
        terms, clients = enrolment.terms, enrolment.clients.tolist()
        size = len(setup.data.samples)
        node = Node(setup, (app.scenario.runtime if settings.simulated else settings).device_here())
        if not settings.simulated:
            node.states = StoredStates(setup.client_state(), enrolment.clients, folder)
        if rows is not None:
            if not rows.are_known:
                _require_data_of_format_2(folder, setup, app)
            rows.store(size)
            if rows.waiting:
                logger.warning(
                    "The run goes on with its %s samples, and without %s new ones.",
                    *(f"{size:,}", f"{rows.waiting:,}"),
                )
            write_atomically(folder / "terms.json", terms.model_dump_json(indent=1))
        cost = RoundCost.of(app.scenario.privacy, terms.client, size)
        recorded = recorded_clients(setup.terms.get("record", {}))
        rounds = {round for round, chosen in recorded.items() if clients[0] in chosen}
        return cls(app, terms, settings, clients, node, size, cost, rounds)

    def is_for(self, enrolment: Enrolment, settings: DeviceSettings) -> bool:
        theirs = enrolment.app.digest, enrolment.terms, enrolment.clients.tolist(), enrolment.size
        own = self.app.digest, self.terms, self.clients, self.size
        return theirs == own and settings == self.settings

    def charge(self, ledger: DeviceLedger, content: RecordDict) -> None:
        """For a message that asks it to train."""
        assignment = Assignment.from_content(content)
        if assignment.clients.tolist() != self.clients:
            raise RefusalError("it trains only once for a message, and only as itself")
        ledger.charge(self.settings, self.cost, self.terms.run, assignment.round)

    def mention_round(self, content: RecordDict) -> None:
        assignment, record = Assignment.from_content(content), self.terms.record
        logger.info("Answered round %s.", assignment.round)
        if record and not assignment.is_poll and assignment.round in self.recorded_rounds:
            with_samples = record.truth and self.settings.allow_recording_samples
            what = "this device's update" + " and its samples" * with_samples
            logger.warning("The server records %s in round %s.", what, assignment.round)

    def mention_terms(self, ledger: DeviceLedger) -> None:
        terms, most = self.terms, self.settings.max_epsilon
        to_come = max(0, terms.rounds - ledger.last_rounds.get(terms.run, 0))
        client = terms.client.model_dump(mode="json", exclude_defaults=True)
        stated = [
            f"app {self.app.digest[:12]}",
            f"{terms.rounds:,} rounds on {self.size:,} samples",
            f"[client] {client or 'at its defaults'}",
            "secure aggregation" if terms.secure_aggregation else "the server sees its update",
            self._describe_noise(ledger, to_come),
            *(["it sends metrics without noise"] if self.app.evaluates else []),
            *([f"recorded in {len(self.recorded_rounds)} rounds"] if self.recorded_rounds else []),
        ]
        logger.warning(
            "Enrolled in the run %s as client %d: %s.",
            terms.run,
            self.clients[0],
            "; ".join(stated),
        )
        if 0 < (left := ledger.rounds_left(self.settings, self.cost, to_come)) < to_come:
            notice = f"max_epsilon = {most:g} leaves it {left:,} of the {to_come:,} rounds to come"
            logger.warning("%s.", notice, extra={FOR_THE_SERVER: notice})

    def _describe_noise(self, ledger: DeviceLedger, rounds: int) -> str:
        if not self.cost.noise:
            return "it adds no noise"
        spent = ledger.epsilon(self.settings)
        after = ledger.epsilon(self.settings, self.cost, rounds)
        return (
            f"noise for each {self.cost.unit}, which in the rounds to come would take its "
            f"epsilon from {spent:.4g} to {after:.4g}"
        )


def _require_data_of_format_2(folder: Path, setup: NodeSetup, app: InstalledApp) -> None:
    """A run that an earlier release began has one checksum of all its samples."""
    if (path := folder / "data-checksum.txt").exists():
        parts = (part.samples for part in (setup.data, *setup.data.held_out.values()))
        if path.read_text() != checksum(parts, app.spec):
            raise RefusalError(run_rows.CHANGED)
