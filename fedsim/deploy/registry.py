"""A running server's knowledge of its devices, which it keeps up with its bundle and publishes."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import httpx

from fedsim.core.errors import InputError
from fedsim.deploy.proxy import Proxy
from fedsim.deploy.server_bundle import ServerBundle, Submission
from fedsim.deploy.status import Awaited, Status
from fedsim.runtimes.flower_internals.link import Presence
from fedsim.runtimes.superlink.process import SuperLink

_REJOINING_SECONDS = 25
_PUBLISHING_SECONDS = 2
_HEARTBEAT_SECONDS = 20  # a device that is heard so long after some news has read it


class WithdrawnError(KeyboardInterrupt):
    """`fedsim deploy stop` has taken the run off the queue."""


class Registry:
    def __init__(self, bundle: ServerBundle, link: SuperLink, proxy: Proxy) -> None:
        self.bundle, self.link, self._proxy = bundle, link, proxy
        self._submission: Submission | None = None
        self._awaited: Awaited | None = None

    @contextmanager
    def opened(self) -> Iterator["Registry"]:
        """A thread keeps it up, so that a key is revoked at once, whatever a run is doing."""
        self._register()  # before the port opens, or a device would be turned away
        with self._proxy.running() as self._nginx:
            self._opened_at, done = time.monotonic(), threading.Event()
            keeper = threading.Thread(target=self._keep_up, args=[done], daemon=True)
            keeper.start()
            try:
                yield self
            finally:
                done.set()
                keeper.join()
                self.bundle.publish(None)

    @contextmanager
    def serving(self, submission: Submission) -> Iterator[None]:
        self._submission = submission
        try:
            yield
        finally:
            self._submission = None

    @property
    def is_starting(self) -> bool:
        return time.monotonic() - self._opened_at < _REJOINING_SECONDS

    def watch(self) -> None:
        self.link.process.require_alive()
        self._nginx.require_alive()

    def presence(self) -> dict[str, Presence]:
        self.watch()
        if self._submission is not None and not self._submission.queued.exists():
            raise WithdrawnError
        return self._by_name(self.link.control.nodes())

    def announce(self, awaited: Awaited | None) -> None:
        self._awaited = awaited

    def _by_name(self, nodes: dict[bytes, Presence]) -> dict[str, Presence]:
        not_yet = Presence(0, False, "", None)
        return {name: nodes.get(key, not_yet) for name, key in self.bundle.devices().items()}

    def _register(self) -> dict[bytes, Presence]:
        """Make the SuperLink's nodes those of the bundle."""
        control = self.link.control
        keys, nodes = set(self.bundle.devices().values()), control.nodes()
        for key in nodes.keys() - keys:
            control.unregister(nodes[key].node)
        for key in keys - nodes.keys():
            with suppress(httpx.HTTPStatusError):  # a damaged key, whose device then stays offline
                control.register(key)
        return nodes

    def _keep_up(self, done: threading.Event) -> None:
        last = Status(0, {})
        while not done.wait(0.5):
            with suppress(httpx.HTTPError, InputError, OSError, ValueError):
                status = self._status(self._by_name(self._register()))
                is_due = status.time - last.time > _PUBLISHING_SECONDS
                if is_due or replace(status, time=last.time, heard=last.heard) != last:
                    self.bundle.publish(last := status)
                self._proxy.follow_certificates()

    def _status(self, present: dict[str, Presence]) -> Status:
        since, submission = self._proxy.announces_rotation_since, self._submission
        return Status(
            time=time.time(),
            online={name: at.online for name, at in present.items()},
            heard={name: at.heard for name, at in present.items()},
            run=submission.folder.name if submission else None,
            awaited=self._awaited,
            know_of_rotation=[
                name
                for name, at in present.items()
                if since and at.online and at.heard and at.heard > since + _HEARTBEAT_SECONDS
            ],
        )
