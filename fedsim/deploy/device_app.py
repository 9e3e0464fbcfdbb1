"""A device's answers to the server's messages."""

import logging
import math
import shutil
import traceback
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import torch
from flwr.app import ConfigRecord, Context, Error, Message, RecordDict

from fedsim.core import user_code
from fedsim.core.errors import InputError, RefusalError, explain, printable
from fedsim.core.limits import is_out_of_memory
from fedsim.core.notices import notices_for_the_server
from fedsim.deploy import finished_model, run_rows
from fedsim.deploy.device_ledger import DeviceLedger
from fedsim.deploy.installed_app import InstalledApp
from fedsim.deploy.memory_guard import MemoryGuard
from fedsim.deploy.participation import DataWatch, Participation
from fedsim.deploy.reply_store import EXCHANGE, ReplyStore
from fedsim.deploy.run_rows import RunRows
from fedsim.federation import messages
from fedsim.federation.flower.internals import CLIENT_APP_RAISED, NODE_UNAVAILABLE, OUT_OF_STEP
from fedsim.federation.node.client_app import build_client_app
from fedsim.federation.node.node import Node
from fedsim.federation.stages.secure.participant import ProtocolError
from fedsim.runtimes.superlink import enrolment as enrolling
from fedsim.runtimes.superlink.apps import App
from fedsim.runtimes.superlink.device_bundle import TRUSTED, DeviceBundle
from fedsim.runtimes.superlink.device_settings import FILE
from fedsim.runtimes.superlink.enrolment import Enrolment
from fedsim.runtimes.superlink.portable import write_files
from fedsim.runtimes.superlink.presence import NodeReport

logger = logging.getLogger(__name__)

_EVALUATIONS = (messages.EVALUATE, messages.EVALUATE_CLIENTS, messages.TRAIN_AND_EVALUATE)
_TRAININGS = (messages.TRAIN, messages.TRAIN_AND_EVALUATE)
# Flower would also route other spellings to these handlers, past the checks that go by kind.
_FOR_REAL_DEVICES = {
    *_EVALUATIONS,
    *_TRAININGS,
    messages.ROSTER,
    messages.PROTOCOL,
    finished_model.KIND,
}


class Device:
    """The server learns why a device refuses, from a `RefusalError`, and of any other error only
    that there was one: its text might quote the data.
    """

    def __init__(self, bundle: DeviceBundle, data: Path | None) -> None:
        self._bundle = bundle
        self._settings = bundle.settings()
        self._settings.device_here()  # so that a missing GPU shows before any run
        self._data = (data or bundle.folder / self._settings.data.expanduser()).resolve()
        self._apps = (bundle.state / "apps").resolve()
        self._part: Participation | None = None
        self._is_enrolled = False
        self._watch: DataWatch | None = None
        self._version, self._problem, self._notices = enrolling.versions(), "", list[str]()
        self._ledger, self._replies = DeviceLedger(bundle.state), ReplyStore(bundle.state)
        self._memory = MemoryGuard(self._settings.max_memory_gb, bundle.state)
        self._client_app = build_client_app(self._enrolled_node)
        self._owners_stamps = self._stamps()

    def check_data(self) -> str:
        """Read the data as the bundle's own app would, so that a mistake shows before any run."""
        app = App.read(self._bundle.folder / "app")
        if self._settings.simulated or not self._bundle.trusts(app):
            return f"data in {self._data}"
        with self._memory.watching(None):
            data, _ = self._install(app, {}).samples(np.zeros(1, np.int64), 0, torch.float32)
        return f"{len(data.samples):,} training samples from {self._data}"

    def seconds_left(self) -> float:
        return self._settings.seconds_left(datetime.now())

    def report(self) -> NodeReport:
        self._notice_the_owners_changes()
        now, most = datetime.now(), self._settings.max_epsilon
        seconds_left = self._settings.seconds_left(now)
        spent = math.inf if most is None else self._ledger.epsilon(self._settings)
        return NodeReport(
            version=self._version,
            problem=printable(self._problem),
            resting_until=f"{now - timedelta(seconds=seconds_left):%H:%M}" * (seconds_left < 0),
            has_new_data=self._watch is not None and self._watch.has_changed(),
            epsilon=spent if math.isfinite(spent) else None,
            max_epsilon=most,
        )

    def _stamps(self) -> list[int]:
        return [run_rows.stamp_of(self._bundle.folder / name) for name in (FILE, TRUSTED)]

    def _notice_the_owners_changes(self) -> None:
        """The last refusal may no longer hold, and the server asks again once it is gone.

        A resting device gets no enrolment, at which it would read its new hours.
        """
        if (stamps := self._stamps()) != self._owners_stamps:
            self._owners_stamps, self._problem = stamps, ""
            with suppress(InputError):  # the next enrolment reports it
                hours = self._bundle.settings().hours
                self._settings = self._settings.model_copy(update={"hours": hours})

    def handle(self, message: Message) -> Message:
        if (earlier := self._replies.find(message.content)) is not None:
            return Message(earlier, reply_to=message)
        content, kind = message.content, message.metadata.message_type
        try:
            with self._memory.watching(str(content.get(EXCHANGE))):
                if enrolling.RECORD in content:
                    self._enrol(content, kind)
                if self._part is None or not self._is_enrolled:  # as after a restart
                    return Message(Error(NODE_UNAVAILABLE, "not enrolled"), reply_to=message)
                reply = self._answer(message, self._part)
            self._problem = ""
            return reply
        except ProtocolError as error:
            logger.warning("This device left a secure aggregation: %s.", error)
            return Message(Error(OUT_OF_STEP, str(error)), reply_to=message)
        except Exception as error:
            self._problem = self._reason_for(error)
            return Message(Error(CLIENT_APP_RAISED, self._problem), reply_to=message)

    def _answer(self, message: Message, part: Participation) -> Message:
        kind, content = message.metadata.message_type, message.content
        trains, is_real = kind in _TRAININGS, not self._settings.simulated
        if kind in _EVALUATIONS and not part.app.evaluates:
            raise RefusalError("its app does not allow evaluation on its samples")
        if is_real and kind not in _FOR_REAL_DEVICES:
            raise RefusalError("a device hands out neither its model nor its state")
        if kind == finished_model.KIND:
            self._part = None  # the run is over, and its memory will be free again
            finished_model.store(content, part, self._bundle.state / "models")
            return Message(RecordDict(), reply_to=message)
        if kind == messages.ROSTER:
            self._ledger.require_room(self._settings, part.cost)
        if trains and is_real:
            part.charge(self._ledger, content)
        ids = message.metadata.run_id, message.metadata.dst_node_id
        reply = self._client_app(message, Context(*ids, {}, RecordDict(), {}))
        if kind == messages.ROSTER and self._notices:
            reply.content[messages.NOTICES] = ConfigRecord({"texts": self._notices})
        self._replies.keep(content, reply.content)
        if trains:
            part.mention_round(content)
        return reply

    def _reason_for(self, error: Exception) -> str:
        """What the server is told. Call it while the error is handled."""
        if isinstance(error, RefusalError):
            logger.warning("This device refused: %s.", error)
            return str(error)
        logger.warning("Error: %s", error if isinstance(error, InputError) else explain(error))
        if self._settings.simulated:
            return traceback.format_exc()
        if is_out_of_memory(error):
            return "it ran out of memory"
        is_mistake = isinstance(error, InputError)
        fault = "its data, its app or its terms are wrong" if is_mistake else "it failed"
        return f"{fault}, and its own log says how"

    def _enrolled_node(self, _: Context) -> Node:
        assert self._part is not None
        return self._part.node

    def _enrol(self, content: RecordDict, kind: str) -> None:
        """A failure leaves the last `Participation`, so that the run can go on with that."""
        self._is_enrolled = False
        if (theirs := content["versions"]["server"]) != self._version:
            raise RefusalError(
                f"it has {self._version}, and the server {theirs!s}. Make them the same"
            )
        enrolment = Enrolment.from_content(content)
        self._require_trust(enrolment.app)
        # Read again, so that what the owner allows can be changed without a restart.
        self._settings = self._bundle.settings()
        folder = self._bundle.state / "runs" / enrolment.terms.run
        if self._part is not None and self._part.terms.run != enrolment.terms.run:
            self._part = None  # frees its memory first
        size = None if kind == messages.ROSTER else enrolment.size  # that one counts anew
        if size is None or self._part is None or not self._part.is_for(enrolment, self._settings):
            # The finished model is due whatever has become of the run's samples.
            has_rows = not self._settings.simulated and kind != finished_model.KIND
            rows = self._rows(folder, size) if has_rows else None
            self._part = self._take_part(enrolment, folder, rows)
        if size is not None:
            run_rows.forget_all_but(folder, size)
        self._is_enrolled = True

    def _rows(self, folder: Path, size: int | None) -> RunRows:
        rows = RunRows(folder, size, run_rows.stamp_of(self._data))
        self._watch = DataWatch(self._data, rows.stamp)
        return rows

    def _take_part(self, enrolment: Enrolment, folder: Path, rows: RunRows | None) -> Participation:
        settings = self._settings
        app = self._install(enrolment.app, enrolment.terms.simulated if settings.simulated else {})
        with notices_for_the_server() as self._notices:
            part = Participation.of(app, enrolment, settings, folder, rows)
            if rows is not None:
                part.mention_terms(self._ledger)
        return part

    def _require_trust(self, app: App) -> None:
        if not self._bundle.trusts(app):
            shutil.rmtree(self._bundle.offered, ignore_errors=True)
            write_files(self._bundle.offered, app.files)
            raise RefusalError(
                f"it does not trust the app {app.digest}. Its owner can read what that changes, "
                "and approve it, with `fedsim deploy approve`"
            )

    def _install(self, app: App, simulated: dict[str, object]) -> InstalledApp:
        user_code.forget(self._apps)
        return InstalledApp.of(app, self._apps / app.digest, self._data, simulated)
