"""`data.name = "npz"`."""

import logging
from collections.abc import Iterator

import numpy as np

from fedsim.core.errors import InputError, abridge
from fedsim.core.limits import require_memory
from fedsim.data.arrays.npz_files import INPUTS, TARGETS, NpzArrays, opened
from fedsim.data.source import RawData, Wanted
from fedsim.data.sources.arrays import ArraySource, Part, by_split
from fedsim.data.split_files import data_files

logger = logging.getLogger(__name__)

_COPIES_WHILE_READING = 3


class Npz(ArraySource):
    """Arrays from `numpy.savez`: one file, or a folder with a file for each client.

    A file holds inputs and targets, such as x and y, or those of each split, such as x_train and
    test_labels. Pickled arrays are never opened.
    """

    input: str | None = None
    """The name of the inputs' array, without its split. Left out: "x", "images", "features" or
    the like."""
    target: str | None = None
    """That of the targets' array. Left out: "y", "labels", "target" or the like."""

    def load(self, wanted: Wanted) -> RawData:
        files, size = data_files(self.path, (".npz",)), 0
        parts: list[Part] = []
        unused: set[str] = set()
        for file in files:
            with opened(file) as arrays:
                size += _COPIES_WHILE_READING * arrays.unpacked_size
                require_memory(size, f"data.path: {self.path}", "Use a part of it.")
                parts += self._parts(arrays, wanted)
                unused |= arrays.unused
        if unused:
            logger.warning("%s: not using the array %s.", self.path, abridge(sorted(unused)))
        clients = {file.client for file in files if file.split in (None, "train")}
        if len(clients) > 1 and wanted.column is None and wanted.spec is None:
            logger.warning(
                '%s: pooling its files. To make %s clients of them, set partition.kind = "column".',
                *(self.path, f"{len(clients):,}"),
            )
        return self.of_parts(by_split(parts, self.path), wanted, self.input)

    def _parts(self, arrays: NpzArrays, wanted: Wanted) -> Iterator[Part]:
        file = arrays.file
        inputs = arrays.only("data.input", self.input, INPUTS)
        targets = arrays.only("data.target", self.target, TARGETS)
        clients = arrays.by_split(wanted.column) if wanted.column else {}
        if lacking := inputs.keys() ^ targets.keys():
            raise InputError(
                f"data.path: {file.path} has only inputs or only targets for the split "
                f"'{min(lacking)}'. Save both, or neither."
            )
        for split in inputs:
            own_inputs, own_targets = arrays.read(inputs[split]), arrays.read(targets[split])
            count = len(np.atleast_1d(own_inputs))
            names = [file.client] * count if file.client and wanted.column == "client" else None
            if split in clients:
                names = arrays.clients(clients[split], count)
            place = f"{file.path} ({inputs[split]})"
            yield Part(place, split, own_inputs, own_targets, names)
