"""Flower's SuperLink, in a thread of this process, on a port of loopback.

It has only the routes that nodes call. The server reaches its state directly, so there is no route
by which anybody could register a key or start a run.
"""

import logging
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import uvicorn

from fedsim.core.errors import RunError
from fedsim.federation.flower.internals import flower_logging_from
from fedsim.runtimes.flower_internals.fleet import LONGEST_WAIT
from fedsim.runtimes.flower_internals.fleet_api import FleetApi
from fedsim.runtimes.flower_internals.link_state import LinkState
from fedsim.runtimes.flower_internals.mailbox import Mailbox
from fedsim.runtimes.flower_internals.objects import use_small_pieces
from fedsim.runtimes.superlink import keys

_BACKLOG = 4096


@dataclass(frozen=True)
class SuperLink:
    port: int
    state: LinkState
    mailbox: Mailbox
    api: FleetApi
    _thread: threading.Thread

    def require_alive(self) -> None:
        if not self._thread.is_alive():
            raise RunError("Flower's SuperLink has ended.")


@contextmanager
def superlink(certificates: Path | None = None) -> Iterator[SuperLink]:
    """It keeps nothing on disk. Without `certificates`, a proxy must provide TLS."""
    use_small_pieces()
    state = LinkState()
    api = FleetApi(state, mailbox := Mailbox(state))
    settings = uvicorn.Config(
        api.application(),
        ssl_certfile=certificates and certificates / keys.CERTIFICATE,
        ssl_keyfile=certificates and certificates / keys.SERVER_KEY,
        backlog=_BACKLOG,
        timeout_keep_alive=2 * LONGEST_WAIT,
        timeout_graceful_shutdown=1,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level=logging.CRITICAL,
        access_log=False,
        server_header=False,
        proxy_headers=False,
    )
    server = uvicorn.Server(settings)
    # Flower would log every request, and every stranger's.
    with socket.create_server(("127.0.0.1", 0)) as listener, flower_logging_from(logging.CRITICAL):
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        link = SuperLink(listener.getsockname()[1], state, mailbox, api, thread)
        thread.start()
        try:
            while not server.started:
                link.require_alive()
                time.sleep(0.01)
            yield link
        finally:
            api.release_all()
            server.should_exit = True
            thread.join()
