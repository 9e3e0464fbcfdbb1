"""A running server's knowledge of its devices, which it keeps up with its bundle and publishes."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from fedsim.core.errors import InputError
from fedsim.core.storage.text_files import read_bytes
from fedsim.deploy import tokens
from fedsim.deploy.authorities import canonical
from fedsim.deploy.proxy import Proxy
from fedsim.deploy.server_bundle import ServerBundle, Submission
from fedsim.deploy.status import Awaited, Status
from fedsim.runtimes.flower_internals.fleet import digest_of
from fedsim.runtimes.superlink import keys
from fedsim.runtimes.superlink.link import SuperLink
from fedsim.runtimes.superlink.presence import Presence

_REJOINING_SECONDS = 25
_PUBLISHING_SECONDS = 2
_CLOCK_TICK_SECONDS = 2  # of a file system, within which a folder's time may not show a change


class WithdrawnError(KeyboardInterrupt):
    """`fedsim deploy stop` has taken the run off the queue."""


class Registry:
    def __init__(self, bundle: ServerBundle, link: SuperLink, proxy: Proxy) -> None:
        self.bundle, self.link, self._proxy = bundle, link, proxy
        self.clock = link.state.clock
        self._submission: Submission | None = None
        self._awaited: Awaited | None = None
        self._keys: dict[str, bytes | None] = {}
        self._keys_as_of, self._lock = 0.0, threading.RLock()
        self._rotation: str | None = None
        """The digest of the authorities, while they include the next one."""
        link.api.admit = self._admit

    @contextmanager
    def opened(self) -> Iterator["Registry"]:
        """A thread keeps it up, so that a key is revoked at once, whatever a run is doing."""
        self._register()  # before the port opens, or a device would be turned away
        self._announce_authorities()
        with self._proxy.running() as self._nginx:
            self._opened_at, done = self.clock(), threading.Event()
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
        return self.clock() - self._opened_at < _REJOINING_SECONDS

    def watch(self) -> None:
        self.link.require_alive()
        self._nginx.require_alive()

    def presence(self) -> dict[str, Presence]:
        self.watch()
        if self._submission is not None and not self._submission.queued.exists():
            raise WithdrawnError
        return self._by_name()

    def announce(self, awaited: Awaited | None) -> None:
        self._awaited = awaited

    def _by_name(self) -> dict[str, Presence]:
        nodes, not_yet = self.link.state.presence(), Presence()
        return {name: nodes.get(key or b"", not_yet) for name, key in self._keys.items()}

    def _admit(self, token: str, public_key: bytes) -> None:
        with self._lock:
            name = tokens.redeem(self.bundle, token, public_key, self._keys)
            self._follow(self._keys | {name: public_key})

    def _register(self) -> None:
        with self._lock:
            changed_at = (self.bundle.folder / "devices").stat().st_mtime
            if (
                abs(time.time() - changed_at) < _CLOCK_TICK_SECONDS
                or changed_at != self._keys_as_of
            ):
                self._follow(self.bundle.devices())
                self._keys_as_of = changed_at

    def _follow(self, by_name: dict[str, bytes | None]) -> None:
        """Make the SuperLink's nodes those with these keys."""
        wanted, nodes = set(filter(None, by_name.values())), self.link.state.presence()
        for key in nodes.keys() - wanted:
            self.link.state.unregister(nodes[key].node)
            self.link.api.wake(nodes[key].node)
        for key in wanted - nodes.keys():
            self.link.state.register(key)
        self._keys = by_name

    def _announce_authorities(self) -> None:
        """That of the certificate which nginx shows, and during a rotation the next."""
        following = self.bundle.next_certificates / keys.AUTHORITY
        upcoming = read_bytes(following) if following.exists() else b""
        self.link.api.announce(listed := canonical(self._proxy.authority + upcoming))
        self._rotation = digest_of(listed) if upcoming else None

    def _keep_up(self, done: threading.Event) -> None:
        last = Status(0, {})
        while not done.wait(0.5):
            with suppress(InputError, OSError, ValueError):
                self._register()
            with suppress(InputError, OSError, ValueError):
                status = self._status()
                is_due = abs(status.time - last.time) > _PUBLISHING_SECONDS
                if is_due or replace(status, time=last.time, heard=last.heard) != last:
                    self.bundle.publish(last := status)
                self._proxy.follow_certificates()
                self._announce_authorities()

    def _status(self) -> Status:
        present, submission = self._by_name(), self._submission
        reports = {name: at.report for name, at in present.items() if at.report}
        return Status(
            time=time.time(),
            online={name: at.online for name, at in present.items()},
            heard={name: at.heard for name, at in present.items()},
            run=submission.folder.name if submission else None,
            awaited=self._awaited,
            know_of_rotation=[n for n, own in reports.items() if own.authorities == self._rotation],
            reports={name: vars(report) for name, report in reports.items()},
        )
