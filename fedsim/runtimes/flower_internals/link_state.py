"""The SuperLink's state, held in the server's own process: its nodes, and one endless run."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from flwr.app import Message
from flwr.common.constant import HEARTBEAT_MAX_INTERVAL, NOOP_ACCOUNT_NAME, NOOP_FLWR_AID
from flwr.server.superlink.linkstate.in_memory_linkstate import InMemoryLinkState
from flwr.supercore.constant import NOOP_FEDERATION_ID, TaskType
from flwr.supercore.corestate import in_memory_corestate
from flwr.supercore.object_store.in_memory_object_store import InMemoryObjectStore
from flwr.superlink.federation import NoOpFederationManager

from fedsim.runtimes.superlink.presence import AwakeClock, NodeReport, Presence

_SILENT_SECONDS = 60  # after which a node counts as offline
_UPLOAD_PAUSE_SECONDS = 30 * 24 * 3600  # Flower discards an upload that pauses for three minutes


@dataclass
class _Contact:
    key: bytes
    heard: float | None = None
    online_until: float = 0
    """By the `AwakeClock`."""
    report: NodeReport | None = None


class LinkState(InMemoryLinkState):
    def __init__(self) -> None:
        super().__init__(NoOpFederationManager(), InMemoryObjectStore())
        vars(in_memory_corestate)["OBJECT_PUSH_SESSION_TTL_SECONDS"] = _UPLOAD_PAUSE_SECONDS
        self.clock = AwakeClock()
        self.hand_out: Callable[[int], list[Message]] = lambda _: []
        self._contacts: dict[int, _Contact] = {}
        self.run_id = self.create_run(
            None, None, None, {}, NOOP_FEDERATION_ID, None, None, TaskType.SERVER_APP
        )
        task = self.run_ids[self.run_id].run.primary_task_id
        assert task is not None
        self.claim_task(task)
        self.activate_task(task)

    def register(self, public_key: bytes) -> None:
        with self.lock:
            node = self.create_node(
                NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, public_key, HEARTBEAT_MAX_INTERVAL
            )
            self._contacts[node] = _Contact(public_key)

    def unregister(self, node: int) -> None:
        with self.lock:
            self.delete_node(NOOP_FLWR_AID, node)
            del self.node_public_key_to_node_id[self._contacts.pop(node).key]

    def hear(self, node: int, report: NodeReport | None = None) -> None:
        """Every request of a node is a heartbeat."""
        with self.lock:
            if self.acknowledge_node_heartbeat(node, HEARTBEAT_MAX_INTERVAL):
                contact = self._contacts[node]
                contact.heard, contact.online_until = time.time(), self.clock() + _SILENT_SECONDS
                contact.report = report or contact.report

    def presence(self) -> dict[bytes, Presence]:
        """The registered nodes by their public keys."""
        now = self.clock()

        def presence_of(node: int, contact: _Contact) -> Presence:
            is_ready = contact.report is not None and not contact.report.resting_until
            is_online = is_ready and now < contact.online_until
            return Presence(node, is_online, contact.heard, contact.report)

        with self.lock:
            return {own.key: presence_of(node, own) for node, own in self._contacts.items()}

    def end_upload(self, session: str) -> None:
        self._cleanup_push_session(session, cleanup_messages=False)

    def activate_node(self, node_id: int, heartbeat_interval: float) -> bool:
        """Flower refuses a node that it takes to be online, as after a crash or a lost answer."""
        return bool(self.acknowledge_node_heartbeat(node_id, heartbeat_interval))

    def deactivate_node(self, node_id: int) -> bool:
        with self.lock:
            self._contacts[node_id].online_until = 0
            return bool(super().deactivate_node(node_id))

    def get_message_ins(
        self, node_id: int, limit: int | None, *, run_id: int | None = None
    ) -> list[Message]:
        """Flower searches all nodes' messages for it, and hands it out only once."""
        return self.hand_out(node_id)

    def _cleanup_expired_task_tokens_locked(self) -> None:
        """The run needs no lease, since it lives in the same process as this state."""
