"""A device's answers to the server's messages."""

import logging
import shutil
import traceback
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.app import ConfigRecord, Context, Error, Message, RecordDict

from fedsim.core import user_code
from fedsim.core.errors import InputError, RefusalError, explain
from fedsim.core.notices import notices_for_the_server
from fedsim.core.storage.atomic import write_atomically
from fedsim.data.dataset import checksum
from fedsim.deploy.installed_app import InstalledApp
from fedsim.deploy.reply_store import ReplyStore
from fedsim.deploy.stored_states import StoredStates
from fedsim.federation import messages
from fedsim.federation.flower.internals import CLIENT_APP_RAISED, NODE_UNAVAILABLE, OUT_OF_STEP
from fedsim.federation.node.client_app import build_client_app
from fedsim.federation.node.node import Node
from fedsim.federation.stages.recording.recorder import recorded_clients
from fedsim.federation.stages.secure.participant import ProtocolError
from fedsim.runtimes.superlink import enrolment as enrolling
from fedsim.runtimes.superlink.apps import App
from fedsim.runtimes.superlink.device_bundle import TRUSTED, DeviceBundle
from fedsim.runtimes.superlink.enrolment import Enrolment
from fedsim.runtimes.superlink.portable import write_files

logger = logging.getLogger(__name__)

_EVALUATIONS = (messages.EVALUATE, messages.EVALUATE_CLIENTS, messages.TRAIN_AND_EVALUATE)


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
        self._node: Node | None = None
        self._evaluates = False
        self._notices: list[str] = []
        self._recorded: dict[int, str] = {}
        self._replies = ReplyStore(bundle.state)
        self._client_app = build_client_app(self._enrolled_node)

    def check_data(self) -> str:
        """Read the data as the bundle's own app would, so that a mistake shows before any run."""
        app = App.read(self._bundle.folder / "app")
        if self._settings.simulated or not self._bundle.trusts(app):
            return f"data in {self._data}"
        data, _ = self._install(app, {}).samples(np.zeros(1, np.int64), 0, torch.float32)
        return f"{len(data.samples):,} training samples from {self._data}"

    def handle(self, message: Message) -> Message:
        kind, content = message.metadata.message_type, message.content
        try:
            if enrolling.RECORD in content:
                self._enrol(content)
            if (earlier := self._replies.find(content)) is not None:
                return Message(earlier, reply_to=message)
            if self._node is None:  # the message was waiting from before a restart
                return Message(Error(NODE_UNAVAILABLE, "not enrolled"), reply_to=message)
            if kind in _EVALUATIONS and not self._evaluates:
                raise RefusalError("its app does not allow evaluation on its samples")
            if kind == messages.CLIENT_MODELS and not self._settings.simulated:
                raise RefusalError("a device does not hand out its model")
            ids = message.metadata.run_id, message.metadata.dst_node_id
            reply = self._client_app(message, Context(*ids, {}, RecordDict(), {}))
            if kind == messages.ROSTER and self._notices:
                reply.content[messages.NOTICES] = ConfigRecord({"texts": self._notices})
            self._replies.keep(content, reply.content)
            if "config" in content and kind.startswith(messages.TRAIN):
                self._mention_round(content)
            return reply
        except ProtocolError as error:
            logger.warning("This device left a secure aggregation: %s.", error)
            return Message(Error(OUT_OF_STEP, str(error)), reply_to=message)
        except RefusalError as error:
            logger.warning("This device refused: %s.", error)
            reason = str(error)
        except Exception as error:
            logger.warning("Error: %s", error if isinstance(error, InputError) else explain(error))
            fault = "its data or its app is wrong" if isinstance(error, InputError) else "it failed"
            reason = f"{fault}, and its own log says how"
            reason = traceback.format_exc() if self._settings.simulated else reason
        return Message(Error(CLIENT_APP_RAISED, reason), reply_to=message)

    def _mention_round(self, content: RecordDict) -> None:
        config: Any = content["config"]
        logger.info("Answered round %s.", config["round"])
        if not config["poll"] and (what := self._recorded.get(config["round"])):
            logger.warning("The server records %s in round %s.", what, config["round"])

    def _enrolled_node(self, _: Context) -> Node:
        assert self._node is not None
        return self._node

    def _enrol(self, content: RecordDict) -> None:
        self._node = None
        if (theirs := content["versions"]["server"]) != enrolling.versions():
            raise RefusalError(
                f"it has {enrolling.versions()}, and the server {theirs!s}. Make them the same"
            )
        enrolment = Enrolment.from_content(content)
        self._require_trust(enrolment.app)
        # Read again, so that what the owner allows can be changed between runs.
        settings = self._settings = self._bundle.settings()
        installed = self._install(
            enrolment.app, enrolment.terms.simulated if settings.simulated else {}
        )
        folder = self._bundle.state / "runs" / enrolment.terms.run
        with notices_for_the_server() as self._notices:
            setup = installed.setup(enrolment, settings, folder)
        chooser = installed.scenario.runtime if settings.simulated else settings
        node = Node(setup, chooser.device_here())
        if not settings.simulated:
            parts = (part.samples for part in (setup.data, *setup.data.held_out.values()))
            _require_same_data(folder, checksum(parts, installed.spec))
            node.states = StoredStates(setup.client_state(), enrolment.clients, folder)
        self._node, self._evaluates = node, installed.evaluates
        record, client = enrolment.terms.record, int(enrolment.clients[0])
        with_samples = record is not None and record.truth and settings.allow_recording_samples
        what = "this device's update" + " and its samples" * with_samples
        chosen = recorded_clients(setup.terms.get("record", {}))
        self._recorded = {round: what for round, own in chosen.items() if client in own}
        logger.info(
            "Enrolled in the run %s as client %d.", enrolment.terms.run, enrolment.clients[0]
        )

    def _require_trust(self, app: App) -> None:
        if not self._bundle.trusts(app):
            offered = self._bundle.state / "offered"
            shutil.rmtree(offered, ignore_errors=True)
            write_files(offered, app.files)
            raise RefusalError(
                f"it does not trust the app {app.digest}. Its owner can read that app in the "
                f"bundle's state/offered, and add the digest to {TRUSTED}"
            )

    def _install(self, app: App, simulated: dict[str, object]) -> InstalledApp:
        user_code.forget(self._apps)
        return InstalledApp.of(app, self._apps / app.digest, self._data, simulated)


def _require_same_data(folder: Path, present: str) -> None:
    path = folder / "data-checksum.txt"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(path, present)
    elif path.read_text() != present:
        raise RefusalError(
            "its data has changed since the run began. Put it back, or start a new run"
        )
