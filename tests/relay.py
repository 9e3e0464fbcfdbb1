"""A TCP relay on loopback that loses, delays and cuts what passes through it."""

import socket
import threading
import time
from contextlib import suppress


class Relay:
    def __init__(self, target):
        self._target, self._listener = target, socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets, self._next, self._lock = set(), None, threading.Lock()
        self._outage, self._free_at = None, {"up": 0, "down": 0}
        self.bytes_a_second, self.carried = None, {"up": 0, "down": 0}
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        _shut(self._listener)
        self.cut()

    def cut(self):
        for end in list(self._sockets):
            _shut(end)

    def strike(self, kind, direction, skipped, seconds=0):
        """After so many pieces that way, one is "dropped", "swallowed" or "delayed"."""
        done = threading.Event()
        self._next = [direction, skipped, kind, seconds, done]
        assert done.wait(120)

    def outage(self, seconds, is_silent):
        """Connections are refused, or else nothing that is sent on them ever arrives."""
        self._outage = "silent" if is_silent else "refused"
        if not is_silent:
            self.cut()
        time.sleep(seconds)
        self._outage = None

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(
                    target=self._link, args=self._listener.accept()[:1], daemon=True
                ).start()

    def _link(self, near):
        with suppress(OSError), near, socket.create_connection(("127.0.0.1", self._target)) as far:
            if self._outage != "refused":
                self._sockets |= {near, far}
                for end in (near, far):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                down = threading.Thread(target=self._pump, args=(far, near, "down"), daemon=True)
                down.start()
                self._pump(near, far, "up")
                down.join()
                self._sockets -= {near, far}

    def _pump(self, source, sink, direction):
        is_dead = False
        with suppress(OSError):
            while piece := source.recv(2**15):
                kind, seconds, done = self._fault(direction)
                time.sleep(seconds)
                done.set()
                if kind == "dropped":
                    break
                is_dead |= kind == "swallowed" or self._outage is not None
                if not is_dead:
                    self._throttle(direction, len(piece))
                    sink.sendall(piece)
        _shut(source)
        _shut(sink)

    def _fault(self, direction):
        with self._lock:
            if (fault := self._next) and fault[0] == direction:
                fault[1] -= 1
                if fault[1] < 0:
                    self._next = None
                    return fault[2:]
        return None, 0, threading.Event()

    def _throttle(self, direction, size):
        with self._lock:
            self.carried[direction] += size
            wait = size / self.bytes_a_second if self.bytes_a_second else 0
            at = self._free_at[direction] = max(self._free_at[direction], time.monotonic()) + wait
        time.sleep(max(0, at - time.monotonic()))


def _shut(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
