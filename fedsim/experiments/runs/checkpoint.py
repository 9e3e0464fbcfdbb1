"""Checkpoints: the server's state in one file, which names the segments that hold the clients'.

A checkpoint adds segments for the clients that changed since the last. A later row replaces an
earlier one, and a segment that is half out of date is written anew. The checkpoint before the
newest is kept with its segments, to fall back on.
"""

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from fedsim.core.errors import InputError
from fedsim.core.storage.tensor_files import DamagedFileError, load_tensors, save_tensors, verify
from fedsim.core.tensor_groups import flatten, group
from fedsim.experiments.run_folder import RunFolder
from fedsim.federation.in_flight import InFlight
from fedsim.federation.messages import ENGINE_PREFIX
from fedsim.federation.node.client_states import Snapshot
from fedsim.federation.server.state import ServerState
from fedsim.training.layout import Buffers

logger = logging.getLogger(__name__)

_OWN_FLOATS = "fedsim.buffers"
_REMEDY = "Resuming goes back to the last good checkpoint."


class Checkpoints:
    def __init__(self, folder: RunFolder, population: int, can_fall_back: bool) -> None:
        """Finds the last good checkpoint, and changes nothing until `save`."""
        self._folder = folder
        self._can_fall_back = can_fall_back
        self._segment_of = np.zeros(population, np.int64)  # 0 for a client without state
        self._rows: dict[int, int] = {}
        self._checksums: dict[int, int] = {}
        """Of the segments of the checkpoint in use, oldest first."""
        self._in_use = self._last_good()
        self._last_number = max(self._checksums, default=0)

    def server(self) -> ServerState | None:
        if self._in_use is None:
            return None
        tensors = load_tensors(self._in_use, _REMEDY)
        with self._folder.reading():
            buffers = Buffers(**group(tensors, "buffers"))
            strategy, rows = group(tensors, "server"), group(tensors, "rows")
            stages = {n: strategy.pop(n) for n in list(strategy) if n.startswith(ENGINE_PREFIX)}
            round, own_floats = int(tensors["round"]), rows.pop(_OWN_FLOATS, None)
            rest = own_floats, stages, InFlight.from_tensors(group(tensors, "in_flight"))
            return ServerState(round, tensors["model"], buffers, strategy, rows, *rest)

    def clients(self) -> Iterator[Snapshot]:
        """Oldest first. They must all be read before the next `save`."""
        self._segment_of[:], self._rows = 0, {}
        for number in self._checksums:
            yield self._note(number, self._read(number))

    def save(self, server: ServerState, changes: Iterable[Snapshot]) -> None:
        newest, previous = self._folder.checkpoint, self._folder.previous_checkpoint
        # The one in use is all that a failure here needs, and the others' room is wanted.
        self.keep_only_the_one_in_use()
        checksums = dict(self._checksums)
        for snapshot in changes:
            checksums |= self._write(snapshot)
        current = np.bincount(self._segment_of, minlength=max(self._rows, default=0) + 1)
        for number in [n for n, rows in self._rows.items() if 2 * current[n] <= rows]:
            if current[number]:
                old = self._read(number)
                still_current = np.flatnonzero(self._segment_of[old.clients] == number)
                checksums |= self._write(old.select(still_current))
            del self._rows[number], checksums[number]
        tensors = {"round": torch.tensor(server.round), "model": server.model}
        rows = server.rows | ({} if server.own_floats is None else {_OWN_FLOATS: server.own_floats})
        kept = server.strategy | server.stages
        tensors |= flatten(buffers=server.buffers._asdict(), server=kept, rows=rows)
        tensors |= flatten(in_flight=server.in_flight.to_tensors())
        tensors["segments"] = torch.tensor(list(checksums), dtype=torch.int64)
        tensors["segment_checksums"] = torch.tensor(list(checksums.values()), dtype=torch.int64)
        save_tensors(newest, tensors, previous if self._in_use and self._can_fall_back else None)
        self._in_use, self._checksums = newest, checksums

    def keep_only_the_one_in_use(self) -> None:
        newest, previous = self._folder.checkpoint, self._folder.previous_checkpoint
        if self._in_use == previous:
            self._in_use = previous.replace(newest)
        previous.unlink(missing_ok=True)
        if self._in_use is None:
            newest.unlink(missing_ok=True)
        for path in set(self._folder.states.glob("*")) - set(map(self._path, self._checksums)):
            path.unlink()

    def _last_good(self) -> Path | None:
        folder = self._folder
        with folder.reading():
            logged = sum(row["round"] > 0 for row in folder.read_metrics())
        if not (logged or folder.checkpoint.exists()):
            return None
        try:
            round, self._checksums = self._verified(folder.checkpoint)
        except DamagedFileError as damage:
            return self._fall_back(damage, logged)
        if round > logged:
            raise InputError(
                f"{folder.metrics} lacks rounds that the checkpoint has. Restore it, or delete "
                f"{folder.checkpoint.name} and the run will replay them."
            )
        return folder.checkpoint

    def _fall_back(self, damage: DamagedFileError, logged: int) -> Path | None:
        if not self._can_fall_back and self._folder.checkpoint.exists():
            raise InputError(
                f"{damage}, and the devices have not kept their state of earlier rounds. Restore "
                f"it, or delete {self._folder.checkpoint.name} and the run will begin again."
            )
        with suppress(DamagedFileError):
            round, checksums = self._verified(self._folder.previous_checkpoint)
            if round <= logged:
                logger.warning("%s. Going back to the checkpoint of round %d.", damage, round)
                self._checksums = checksums
                return self._folder.previous_checkpoint
        logger.warning("%s. With no good checkpoint, the run is replayed from round 1.", damage)
        return None

    def _verified(self, path: Path) -> tuple[int, dict[int, int]]:
        """A checkpoint's round, and its segments' checksums. The oldest files have none."""
        verify(path, needs_checksum=False)
        tensors = load_tensors(path, _REMEDY)
        if "segment_checksums" in tensors:
            verify(path, needs_checksum=True)
        if not {"round", "model", "segments"} <= tensors.keys():
            raise DamagedFileError(f"{path} is not a checkpoint")
        found = {n: verify(self._path(n), False) for n in tensors["segments"].tolist()}
        if "segment_checksums" in tensors:
            for number, stated in zip(found, tensors["segment_checksums"].tolist(), strict=True):
                if found[number] != stated:
                    raise DamagedFileError(f"{self._path(number)} is of another checkpoint")
        return int(tensors["round"]), found

    def _write(self, snapshot: Snapshot) -> dict[int, int]:
        self._last_number += 1
        self._folder.states.mkdir(exist_ok=True)
        checksum = save_tensors(self._path(self._last_number), snapshot.to_tensors())
        self._note(self._last_number, snapshot)
        return {self._last_number: checksum}

    def _note(self, number: int, snapshot: Snapshot) -> Snapshot:
        self._segment_of[snapshot.clients], self._rows[number] = number, len(snapshot.clients)
        return snapshot

    def _read(self, number: int) -> Snapshot:
        return Snapshot.from_tensors(load_tensors(self._path(number), _REMEDY))

    def _path(self, number: int) -> Path:
        return self._folder.states / f"segment-{number}.safetensors"
