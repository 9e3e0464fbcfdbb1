"""Flower's SuperLink, with two changes for bad networks. Run as a module."""

from flwr.server.superlink.linkstate.in_memory_linkstate import InMemoryLinkState
from flwr.supercore.corestate import in_memory_corestate
from flwr.superlink.cli import flower_superlink

_UPLOAD_PAUSE_SECONDS = 24 * 3600


def main() -> None:
    activate = InMemoryLinkState.activate_node

    def activate_anew(state: InMemoryLinkState, node_id: int, heartbeat_interval: float) -> bool:
        """Flower refuses a node that it takes to be online, as after a crash or a lost answer."""
        with state.lock:
            state.deactivate_node(node_id)
            return activate(state, node_id, heartbeat_interval)

    InMemoryLinkState.activate_node = activate_anew  # type: ignore[method-assign,assignment]
    # Flower discards an upload that pauses for three minutes.
    vars(in_memory_corestate)["OBJECT_PUSH_SESSION_TTL_SECONDS"] = _UPLOAD_PAUSE_SECONDS
    flower_superlink()


if __name__ == "__main__":
    main()
