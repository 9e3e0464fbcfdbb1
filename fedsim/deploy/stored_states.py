"""A device's client state, on its own disk."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from fedsim.core.errors import RefusalError
from fedsim.core.randomness import Integers
from fedsim.core.storage.tensor_files import load_tensors, save_tensors
from fedsim.federation.node.client_states import ClientStates, Snapshot


class StoredStates(ClientStates):
    """A file for the accepted token, and one for the newest. The server says which holds."""

    def __init__(self, initial: dict[str, Tensor], clients: Integers, folder: Path) -> None:
        super().__init__(initial, clients, sys.maxsize)
        self._folder = folder
        self._accepted = 0

    def settle(self, accepted: int) -> None:
        self._accepted, path = accepted, self._path(accepted)
        super().restore(None)
        if self._initial and accepted:
            if not path.exists():
                raise RefusalError("its state for this run is gone. Restore it, or start a new run")
            super().restore(Snapshot.from_tensors(load_tensors(path, "Restore it from a copy.")))

    def seal(self, token: int) -> None:
        """On disk before the reply leaves, so that the server never accepts what a crash loses."""
        if not self._initial:
            return
        super().seal(token)
        super().settle(token)
        save_tensors(
            self._path(token), Snapshot(self._clients, self.gather(self._clients)).to_tensors()
        )
        for path in self._folder.glob("*.safetensors"):
            if path not in (self._path(token), self._path(self._accepted)):
                path.unlink()

    @contextmanager
    def as_if_accepted(self, token: int) -> Iterator[None]:
        self.settle(token)  # which only reads, here
        yield

    def snapshot(self) -> Snapshot:
        raise RefusalError("a device does not hand out its state")

    def restore(self, snapshot: Snapshot | None) -> None:
        raise RefusalError("a device takes no state from the server")

    def _path(self, token: int) -> Path:
        return self._folder / f"ticket-{token}.safetensors"
