"""A submitted run, from where it stands to its end."""

import logging
import time
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from fedsim.core.errors import InputError, abridge
from fedsim.deploy import device_experiment
from fedsim.deploy.messenger import DeviceMessenger
from fedsim.deploy.registry import Registry
from fedsim.deploy.remote_nodes import Devices
from fedsim.deploy.roster import Roster, enrol, enrol_late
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
from fedsim.runtimes.superlink.apps import App
from fedsim.runtimes.superlink.enrolment import Enrolment

logger = logging.getLogger(__name__)
PROGRESS = logger.getChild("progress")

_SECONDS_TO_ASK_AGAIN = 300


class _NewRoster(BaseException):
    """The run goes on from its checkpoint, with the roster that its manifest now has."""


class DeviceRun:
    def __init__(self, submission: Submission, registry: Registry, signals: Signals) -> None:
        self._registry, self._signals = registry, signals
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
        self._refused_at: dict[str, float] = {}

    def carry_out(self) -> None:
        while True:
            try:
                with self._folder.locked():
                    return self._go_on()
            except _NewRoster:
                continue

    def _go_on(self) -> None:
        folder, registry = self._folder, self._registry
        if begun := folder.manifest.exists():
            roster = Roster(**RunFolder.existing(folder.path).read_json(folder.manifest)["devices"])
        elif not (roster := Roster([*registry.bundle.devices()])).names:
            raise InputError("The server has no device. Add one with `fedsim deploy add`.")
        experiment = self._plan(roster)
        approved = App.read(registry.bundle.app)
        enrolment = Enrolment.of(experiment.blueprint, experiment.setup, roster.run, approved)
        with registry.link.control.run(registry.watch) as grid:
            messenger = DeviceMessenger(
                grid,
                list(roster.names),
                registry,
                lambda client, content: enrolment.for_clients(np.array([client])).attach(content),
            )
            if not begun:
                roster = enrol(roster, messenger, self._start_with or len(roster.names))
                experiment = self._plan(roster)
                with self._signals.deferred():
                    create_run(folder, self._as_stored(experiment), devices=asdict(roster))
                if absent := [name for name in messenger.names if name not in roster.names]:
                    logger.warning("The run begins without %s.", abridge(absent))
                    raise _NewRoster  # which numbers the devices anew

            def after_round(row: dict[str, Any]) -> None:
                rounds = self._scenario.rounds
                PROGRESS.warning("%s: round %d of %d.", folder.path.name, row["round"], rounds)
                if self._start_with is not None and row["round"] < rounds:
                    self._take_in_late_device(roster, messenger, row["round"])

            nodes = Devices(messenger, experiment.setup, experiment.coordinator)
            connection = StartedNodes(
                nodes, f"devices: {abridge(roster.names)}", "fedsim deploy resume"
            )
            request = Request(quiet=True, callback=after_round)
            serve_run(self._as_stored(experiment), connection, folder, request, self._signals)

    def _plan(self, roster: Roster) -> Experiment:
        folder, scenario = self._folder, self._scenario
        beginning = open_run(folder.path).beginning() if folder.manifest.exists() else None
        remote = device_experiment.remote_of(self._registry.bundle, len(roster.names))
        remote = replace(remote, sizes=np.array(roster.sizes)) if roster.sizes else remote
        planned = device_experiment.plan(scenario, remote, beginning)
        return replace(planned, coordinator=replace(planned.coordinator, growth=roster.growth()))

    def _as_stored(self, experiment: Experiment) -> Experiment:
        scenario = device_experiment.relative_to(self._scenario, self._folder.path)
        return replace(experiment, scenario=scenario)

    def _take_in_late_device(self, roster: Roster, messenger: DeviceMessenger, round: int) -> None:
        for name, at in self._registry.presence().items():
            is_due = time.monotonic() >= self._refused_at.get(name, -np.inf) + _SECONDS_TO_ASK_AGAIN
            if at.online and is_due and name not in roster.names:
                size = enrol_late(name, messenger, self._scenario.server.deadline)
                if isinstance(size, int):
                    self._write(roster.with_late(name, size, round))
                    logger.info("%s takes part from round %d on.", name, round + 1)
                    raise _NewRoster
                logger.warning("The run goes on without %s (%s).", name, size)
                self._refused_at[name] = time.monotonic()

    def _write(self, roster: Roster) -> None:
        folder = self._folder
        manifest = folder.read_json(folder.manifest)
        folder.write_json(folder.manifest, manifest | {"devices": asdict(roster)})
