"""`fedsim deploy serve`: the SuperLink, its proxy, and the submitted runs one after another."""

import logging
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import httpx
import numpy as np

from fedsim.core import user_code
from fedsim.core.errors import InputError, RunError, abridge, explain
from fedsim.core.storage.atomic import write_atomically
from fedsim.core.storage.folders import locked
from fedsim.core.storage.formats import FORMAT
from fedsim.deploy import device_experiment
from fedsim.deploy.addresses import Address
from fedsim.deploy.messenger import DeviceMessenger
from fedsim.deploy.proxy import find_nginx, proxy, require_free
from fedsim.deploy.remote_nodes import Devices, enrol_devices
from fedsim.deploy.server_bundle import ServerBundle, Submission
from fedsim.experiments.run_folder import RunFolder
from fedsim.experiments.runs.request import Request
from fedsim.experiments.runs.saved_model import stored_weights
from fedsim.experiments.runs.signals import Signals
from fedsim.experiments.runs.supervision import Connection, create_run, serve_run
from fedsim.experiments.scenario.draft import Draft
from fedsim.experiments.scenario.scenario import check_scenario
from fedsim.runtimes.flower_internals.link import Presence
from fedsim.runtimes.superlink.children import Child
from fedsim.runtimes.superlink.enrolment import Enrolment
from fedsim.runtimes.superlink.process import SuperLink, superlink
from fedsim.training.process import training_process

logger = logging.getLogger(__name__)


class _Withdrawn(KeyboardInterrupt):
    """`fedsim deploy stop` has taken the run off the queue."""


def serve(bundle: ServerBundle, listen_on: str | None) -> None:
    """Runs until a signal ends it."""
    address, _ = bundle.settings()
    everywhere = "::" if ":" in address.host else "0.0.0.0"
    loopback = address.host.replace("localhost", "127.0.0.1")
    listen = Address(listen_on or (loopback if address.is_loopback else everywhere), address.port)
    find_nginx()
    signals = Signals()
    with (
        signals.handled(),
        training_process(),
        locked(bundle.folder),
        ExitStack() as stack,
    ):
        require_free(listen)
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedsim-")))
        link = stack.enter_context(superlink(bundle.folder, scratch))
        _register(bundle, link)  # before the port opens, or a device would be turned away
        nginx = stack.enter_context(proxy(listen, link.port, bundle.folder, scratch))
        stack.enter_context(_keeping_register(bundle, link))
        logger.warning("Listening on %s, for devices only.", listen)
        server = _Server(bundle, link, nginx, signals)
        while True:
            server.watch()
            if queued := [run for run in bundle.submissions() if run.queued.exists()]:
                server.carry_out(queued[0])
            time.sleep(0.2)


def _register(bundle: ServerBundle, link: SuperLink) -> dict[str, bool]:
    """Make the SuperLink's nodes those of the bundle, and say which are online."""
    devices, nodes = bundle.devices(), link.control.nodes()
    for key in nodes.keys() - devices.values():
        link.control.unregister(nodes[key].node)
    for key in devices.values() - nodes.keys():
        with suppress(httpx.HTTPStatusError):  # a damaged key, whose device then stays offline
            link.control.register(key)
    return {name: key in nodes and nodes[key].online for name, key in devices.items()}


@contextmanager
def _keeping_register(bundle: ServerBundle, link: SuperLink) -> Iterator[None]:
    """In a thread, so that a key is revoked at once, whatever a run is doing."""
    done = threading.Event()

    def keep() -> None:
        published, at = None, 0.0
        while not done.wait(0.5):
            with suppress(httpx.HTTPError, InputError, OSError):
                online = _register(bundle, link)
                if online != published or time.monotonic() - at > 5:
                    bundle.publish(published := online)
                    at = time.monotonic()

    keeper = threading.Thread(target=keep, daemon=True)
    keeper.start()
    try:
        yield
    finally:
        done.set()
        keeper.join()
        bundle.publish(None)


class _Server:
    def __init__(
        self, bundle: ServerBundle, link: SuperLink, nginx: Child, signals: Signals
    ) -> None:
        self._bundle, self._link, self._nginx, self._signals = bundle, link, nginx, signals

    def watch(self) -> None:
        self._link.process.require_alive()
        self._nginx.require_alive()

    def carry_out(self, submission: Submission) -> None:
        """A run stays queued if the server itself is stopped or fails."""
        log, fedsim_logger = (
            logging.FileHandler(submission.log, encoding="utf-8"),
            logging.getLogger("fedsim"),
        )
        fedsim_logger.addHandler(log)
        try:
            self._run(submission)
        except _Withdrawn:
            return
        except Exception as error:
            self.watch()
            cause = str(error) if isinstance(error, InputError | RunError) else explain(error)
            write_atomically(submission.error, cause)
            fedsim_logger.removeHandler(log)
            logger.warning("%s: %s", submission.folder.name, cause)
        finally:
            fedsim_logger.removeHandler(log)
            log.close()
            user_code.forget(submission.folder)
        submission.queued.unlink(missing_ok=True)

    def _run(self, submission: Submission) -> None:
        folder = RunFolder(submission.folder)
        draft = Draft.read(submission.scenario)
        draft.name = submission.folder.name
        scenario, begun = check_scenario(draft, {}), folder.manifest.exists()
        manifest = RunFolder.existing(folder.path).read_json(folder.manifest) if begun else {}
        roster = manifest.get("devices") or {
            "run": uuid.uuid4().hex,
            "names": [*self._bundle.devices()],
        }
        if not roster["names"]:
            raise InputError("The server has no device. Add one with `fedsim deploy add`.")
        start = stored_weights(folder, folder.start, "Restore it from a copy.") if begun else None
        format = folder.format() if begun else FORMAT
        remote = device_experiment.remote_of(self._bundle, len(roster["names"]))
        draft_plan = device_experiment.plan(scenario, remote, start, format)
        enrolment = Enrolment.of(draft_plan.blueprint, draft_plan.setup, roster["run"])

        def presence() -> dict[str, Presence]:
            self.watch()
            if not submission.queued.exists():
                raise _Withdrawn
            nodes, not_yet = self._link.control.nodes(), Presence(0, False, "")
            return {name: nodes.get(key, not_yet) for name, key in self._bundle.devices().items()}

        with folder.locked(), self._link.control.run(self.watch) as grid, ExitStack() as stack:
            messenger = DeviceMessenger(
                grid,
                roster["names"],
                presence,
                lambda c, content: enrolment.for_clients(np.array([c])).attach(content),
            )
            stack.enter_context(closing(messenger))
            sizes = np.array(roster["sizes"]) if begun else enrol_devices(messenger)
            experiment = device_experiment.plan(
                scenario, replace(remote, sizes=sizes), start, format
            )
            experiment = replace(
                experiment, scenario=device_experiment.relative_to(scenario, folder.path)
            )
            if not begun:
                with self._signals.deferred():
                    create_run(folder, experiment, devices=roster | {"sizes": sizes.tolist()})
            nodes = Devices(messenger, experiment.setup, sizes, scenario.server)
            connection = Connection(
                nodes, f"devices: {abridge(roster['names'])}", "fedsim deploy resume"
            )
            serve_run(experiment, connection, folder, Request(), self._signals)
