"""A submitted run, from where it stands to its end, and its model's way to the devices."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from flwr.app import RecordDict

from fedsim.core.errors import InputError, RunError, abridge
from fedsim.deploy import device_experiment
from fedsim.deploy.delivery import Delivery
from fedsim.deploy.messenger import DeviceMessenger
from fedsim.deploy.registry import Registry
from fedsim.deploy.remote_nodes import Devices
from fedsim.deploy.roster import Admission, Roster
from fedsim.deploy.run_rows import CHANGED
from fedsim.deploy.server_bundle import Submission
from fedsim.experiments.run_folder import RunFolder
from fedsim.experiments.runs.changes import changes_in, refuse_to_resume
from fedsim.experiments.runs.experiment import Experiment
from fedsim.experiments.runs.fingerprints import Fingerprints
from fedsim.experiments.runs.manifest import create_run
from fedsim.experiments.runs.request import Request
from fedsim.experiments.runs.signals import Signals
from fedsim.experiments.runs.stored_run import open_run
from fedsim.experiments.runs.supervision import StartedNodes, serve_run
from fedsim.experiments.scenario.draft import Draft
from fedsim.experiments.scenario.scenario import check_scenario
from fedsim.federation.rounds import DropReason
from fedsim.runtimes.superlink.apps import App
from fedsim.runtimes.superlink.enrolment import Enrolment
from fedsim.runtimes.superlink.presence import NodeReport

logger = logging.getLogger(__name__)
PROGRESS = logger.getChild("progress")

SECONDS_TO_ASK_AGAIN = 300
"""After a refusal, unless the device reports that its problem is gone."""
_SECONDS_BETWEEN_INTAKES = 30  # of one device's new samples, each of which plans the run anew
# A device that takes longer gets the model while the server is idle, and then has more time.
_DELIVERY_SECONDS, _LATE_DELIVERY_SECONDS = 60, 900


class _NewRoster(BaseException):
    """The run goes on from its checkpoint, with the roster that its manifest now has."""


class DeviceRun:
    def __init__(self, submission: Submission, registry: Registry, signals: Signals) -> None:
        self._submission, self._registry, self._signals = submission, registry, signals
        self._folder = RunFolder(submission.folder)
        draft = Draft.read(submission.scenario)
        draft.name = submission.folder.name
        if self._folder.manifest.exists():
            open_run(submission.folder).restore_defaults(draft)
        self._scenario = check_scenario(draft, {})
        if self._folder.manifest.exists():
            fingerprints = Fingerprints.of(self._scenario.document)
            as_stored = device_experiment.relative_to(self._scenario, self._folder.path)
            if changed := changes_in(self._folder, as_stored, fingerprints):
                raise refuse_to_resume(changed)
        least = submission.start_with
        self._start_with = int(least.read_text()) if least.exists() else None
        self._not_before: dict[str, float] = {}
        self._had_problem: set[str] = set()

    def carry_out(self) -> None:
        self._submission.owe_model([])
        while True:
            try:
                with self._folder.locked(), self._connected() as (experiment, messenger):
                    return self._go_on(experiment, messenger)
            except _NewRoster:
                continue

    def deliver_late(self) -> None:
        """For a completed run, to the devices that were absent at its end."""
        with self._folder.locked(), self._connected() as (experiment, messenger):
            self._deliver(experiment, messenger, _LATE_DELIVERY_SECONDS)

    @contextmanager
    def _connected(self) -> Iterator[tuple[Experiment, DeviceMessenger]]:
        folder, registry = self._folder, self._registry
        if folder.manifest.exists():
            stored = RunFolder.existing(folder.path).read_json(folder.manifest)
            self._roster = Roster(**stored["devices"])
        elif names := [*registry.presence()]:
            self._roster = Roster(names)
        else:
            raise InputError("The server has no device. Add one with `fedsim deploy add`.")
        experiment, approved = self._plan(), App.read(registry.bundle.app)
        enrolment = Enrolment.of(experiment.blueprint, experiment.setup, self._roster.run, approved)

        def enrol(client: int, content: RecordDict) -> RecordDict:
            own = enrolment.for_clients(np.array([client]), self._roster.size_of(client))
            return own.attach(content)

        mailbox = registry.link.mailbox
        try:
            yield experiment, DeviceMessenger(mailbox, list(self._roster.names), registry, enrol)
        finally:
            mailbox.clear()

    def _go_on(self, experiment: Experiment, messenger: DeviceMessenger) -> None:
        folder, rounds = self._folder, self._scenario.rounds
        admission = Admission(messenger, self._registry.bundle, self._scenario.server.deadline)
        if not folder.manifest.exists():
            experiment = self._begin(admission, messenger.names)
        takes_new_samples = device_experiment.takes_new_samples(experiment)

        def after_round(row: dict[str, Any]) -> None:
            PROGRESS.warning("%s: round %d of %d.", folder.path.name, row["round"], rounds)
            if self._start_with is not None and row["round"] < rounds:
                self._take_in_late_device(admission, row["round"])
            if takes_new_samples and row["round"] < rounds:
                self._take_in_new_samples(admission, row["round"])

        nodes = Devices(messenger, experiment.setup, experiment.coordinator)
        description = f"devices: {abridge(self._roster.names)}"
        connection = StartedNodes(nodes, description, "fedsim deploy resume")
        request = Request(quiet=True, callback=after_round)
        try:
            stored = self._as_stored(experiment)
            result = serve_run(stored, connection, folder, request, self._signals)
        except RunError:
            if takes_new_samples:
                self._take_in_lost_samples(admission)
            raise
        if result.summary["status"] == "completed":
            self._submission.owe_model(self._roster.names)
            self._deliver(experiment, messenger, _DELIVERY_SECONDS)

    def _begin(self, admission: Admission, asked: list[str]) -> Experiment:
        self._roster = admission.begin(self._roster, self._start_with or len(asked))
        experiment = self._plan()
        with self._signals.deferred():
            create_run(self._folder, self._as_stored(experiment), devices=asdict(self._roster))
        if absent := [name for name in asked if name not in self._roster.names]:
            logger.warning("The run begins without %s.", abridge(absent))
            raise _NewRoster  # which numbers the devices anew
        return experiment

    def _plan(self) -> Experiment:
        folder, scenario, roster = self._folder, self._scenario, self._roster
        beginning = open_run(folder.path).beginning() if folder.manifest.exists() else None
        remote = device_experiment.remote_of(self._registry.bundle, len(roster.names))
        remote = replace(remote, sizes=np.array(roster.sizes)) if roster.sizes else remote
        planned = device_experiment.plan(scenario, remote, beginning)
        return replace(planned, coordinator=replace(planned.coordinator, growth=roster.growth()))

    def _as_stored(self, experiment: Experiment) -> Experiment:
        scenario = device_experiment.relative_to(self._scenario, self._folder.path)
        return replace(experiment, scenario=scenario)

    def _take_in_late_device(self, admission: Admission, round: int) -> None:
        for name, at in self._registry.presence().items():
            is_mended = name in self._had_problem and not at.has_problem
            if at.online and (is_mended or self._is_due(name)) and name not in self._roster.names:
                self._had_problem.discard(name)
                size = admission.late(self._roster, name)
                if isinstance(size, int):
                    logger.info("%s takes part from round %d on.", name, round + 1)
                    self._go_on_with(self._roster.with_late(name, size, round))
                logger.warning("The run goes on without %s (%s).", name, size)
                self._put_off(name, SECONDS_TO_ASK_AGAIN)
                if self._registry.presence().get(name, at).has_problem:
                    self._had_problem.add(name)

    def _take_in_new_samples(self, admission: Admission, round: int) -> None:
        grown = self._clients_whose(lambda report: report.has_new_data)
        due = [client for client in grown if self._is_due(self._roster.names[client])]
        if (roster := self._recounted(admission, due, round)) and roster != self._roster:
            self._go_on_with(roster)

    def _take_in_lost_samples(self, admission: Admission) -> None:
        """A round that failed because a device had lost samples is tried with those that it has."""
        shrunk = self._clients_whose(lambda own: own.has_new_data and own.problem == CHANGED)
        if roster := self._recounted(admission, shrunk, len(self._folder.read_metrics())):
            self._go_on_with(roster)

    def _clients_whose(self, holds: Callable[[NodeReport], bool]) -> list[int]:
        present = self._registry.presence()
        names = {
            name for name, at in present.items() if at.online and at.report and holds(at.report)
        }
        return [client for client, name in enumerate(self._roster.names) if name in names]

    def _recounted(self, admission: Admission, clients: list[int], round: int) -> Roster | None:
        """None unless one of these devices has taken its changed data in."""
        roster, is_taken = self._roster, False
        for client, size in admission.recount(roster, clients).items():
            name, before = roster.names[client], roster.sizes[client]
            if not isinstance(size, int):
                logger.warning("%s goes on with its %d samples (%s).", name, before, size)
                self._put_off(name, SECONDS_TO_ASK_AGAIN)
                continue
            is_taken = True
            self._put_off(name, _SECONDS_BETWEEN_INTAKES)
            if size != before:
                logger.warning("%s has %d samples from round %d on.", name, size, round + 1)
                roster = roster.resized(client, size, round)
        return roster if is_taken else None

    def _is_due(self, name: str) -> bool:
        return self._registry.clock() >= self._not_before.get(name, -math.inf)

    def _put_off(self, name: str, seconds: float) -> None:
        self._not_before[name] = self._registry.clock() + seconds

    def _go_on_with(self, roster: Roster) -> None:
        folder = self._folder
        manifest = folder.read_json(folder.manifest)
        folder.write_json(folder.manifest, manifest | {"devices": asdict(roster)})
        raise _NewRoster

    def _deliver(
        self, experiment: Experiment, messenger: DeviceMessenger, deadline: float | None
    ) -> None:
        names, owed = self._roster.names, set(self._submission.owed_model())
        delivery = Delivery.of(experiment, self._folder)
        clients = [client for client, name in enumerate(names) if name in owed]
        dropped = messenger.exchange(delivery, clients, "The finished model", deadline)
        absent = {
            names[c]: why for c, why in dropped.items() if why.reason is not DropReason.REVOKED
        }
        self._submission.owe_model(list(absent))
        if absent:
            listed = abridge(f"{name} ({why})" for name, why in absent.items())
            logger.warning("The server will offer the finished model to %s again.", listed)
