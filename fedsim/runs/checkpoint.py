"""Checkpoints: the server's state in one file, which names the segments that hold the clients'.

A checkpoint adds segments for the clients that changed since the last. A later row replaces an
earlier one, and a segment that is half out of date is written anew.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch

from fedsim.node.client_states import Snapshot
from fedsim.server.state import ServerState
from fedsim.storage.folder import RunFolder
from fedsim.storage.tensor_files import load_tensors, require_whole, save_tensors
from fedsim.tensor_groups import flatten, group
from fedsim.training.layout import Buffers

_REMEDY = "Restore it, or delete checkpoint.safetensors and the run will replay from round 1."


class Checkpoints:
    def __init__(self, folder: RunFolder, population: int) -> None:
        self._folder = folder
        self._segment_of = np.zeros(population, np.int64)  # 0 for a client without state
        self._rows: dict[int, int] = {}

    def server(self) -> ServerState | None:
        if not self._folder.checkpoint.exists():
            return None
        tensors = self._load()
        with self._folder.reading():
            for number in tensors["segments"].tolist():
                require_whole(self._path(number), _REMEDY)
            buffers = Buffers(**group(tensors, "buffers"))
            strategy, rows = group(tensors, "server"), group(tensors, "rows")
            return ServerState(int(tensors["round"]), tensors["model"], buffers, strategy, rows)

    def clients(self) -> Iterator[Snapshot]:
        """Oldest first. They must all be read before the next `save`."""
        self._segment_of[:], self._rows = 0, {}
        for number in self._load()["segments"].tolist() if self._folder.checkpoint.exists() else []:
            yield self._note(number, self._read(number))

    def save(self, server: ServerState, changes: Iterable[Snapshot]) -> None:
        for snapshot in changes:
            self._write(snapshot)
        current = np.bincount(self._segment_of, minlength=max(self._rows, default=0) + 1)
        for number in [n for n, rows in self._rows.items() if 2 * current[n] <= rows]:
            if current[number]:
                old = self._read(number)
                self._write(old.select(np.flatnonzero(self._segment_of[old.clients] == number)))
            del self._rows[number]
        tensors = {"round": torch.tensor(server.round), "model": server.model}
        tensors |= flatten(
            buffers=server.buffers._asdict(), server=server.strategy, rows=server.rows
        )
        tensors["segments"] = torch.tensor(list(self._rows), dtype=torch.int64)
        save_tensors(self._folder.checkpoint, tensors)
        for path in set(self._folder.states.glob("*")) - set(map(self._path, self._rows)):
            path.unlink()

    def _write(self, snapshot: Snapshot) -> None:
        number = max(self._rows, default=0) + 1
        self._folder.states.mkdir(exist_ok=True)
        save_tensors(self._path(number), snapshot.to_tensors())
        self._note(number, snapshot)

    def _note(self, number: int, snapshot: Snapshot) -> Snapshot:
        self._segment_of[snapshot.clients], self._rows[number] = number, len(snapshot.clients)
        return snapshot

    def _read(self, number: int) -> Snapshot:
        return Snapshot.from_tensors(load_tensors(self._path(number), _REMEDY))

    def _load(self) -> dict[str, torch.Tensor]:
        remedy = "Delete it, and the run will replay from round 1."
        return load_tensors(self._folder.checkpoint, remedy)

    def _path(self, number: int) -> Path:
        return self._folder.states / f"segment-{number}.safetensors"
