"""`partition.kind = "flwr:NAME"`: the partitioners of flwr-datasets."""

import inspect
import logging
from typing import Any

import numpy as np
from pydantic import ConfigDict, PositiveInt

from fedsim.core.errors import InputError, blame_input, suggest
from fedsim.core.extras import import_extra
from fedsim.core.options import NamedOptions
from fedsim.core.randomness import Integers, generator, hashed, seeded
from fedsim.data.dataset import Dataset
from fedsim.data.partitions import Partition, require_labels
from fedsim.data.source import Wanted

logger = logging.getLogger(__name__)

_LABEL, _ROW = "label", "fedsim row"


class FlowerPartition(Partition, NamedOptions):
    """A partitioner of flwr-datasets, such as "flwr:PathologicalPartitioner".

    The section's further keys are its arguments. `partition_by` is "label", or a column of the
    data. Its seed comes from the scenario's, unless you give one.
    """

    model_config = ConfigDict(extra="allow")

    clients: PositiveInt | None = None
    """Its `num_partitions`, where it takes that. Left out: 10."""

    @classmethod
    def accepts(cls, key: str) -> bool:
        return key in cls.option_names()

    @classmethod
    def option_names(cls) -> list[str]:
        known = [] if cls.identifier == "NAME" else inspect.signature(cls._partitioner()).parameters
        return [*cls.model_fields, *known]

    @classmethod
    def _partitioner(cls) -> Any:
        library = import_extra("flwr_datasets.partitioner", "partition.kind")
        # A vertical one divides the columns, and here all clients train one model.
        known = [n for n in library.__all__ if n != "Partitioner" and not n.startswith("Vertical")]
        if (name := cls.identifier.removesuffix("Partitioner") + "Partitioner") not in known:
            raise InputError(
                f"partition.kind: '{cls.identifier}' is not known. {suggest(name, known)}"
            )
        return getattr(library, name)

    def wanted(self, seed: int) -> Wanted:
        column = (self.model_extra or {}).get("partition_by", _LABEL)
        return Wanted(seed, None if column == _LABEL else column, self.clients)

    def split(self, data: Dataset, seed: int) -> tuple[Integers, int]:
        kind, size = self._partitioner(), len(data.train)
        takes = inspect.signature(kind).parameters
        ours = {"num_partitions": self.clients or 10, "partition_by": _LABEL}
        ours["seed"] = int(hashed(seed, "partition")[0] % 2**32)
        options = {key: value for key, value in ours.items() if key in takes}
        options |= self.model_extra or {}
        # Some cut the rows as they come, and expect them shuffled, as FederatedDataset has them.
        order = generator(seed, "partition").permutation(size)
        columns = {_ROW: order}
        if (column := options.get("partition_by")) == _LABEL:
            require_labels(data, f"flwr:{self.identifier}")
            columns[_LABEL] = data.train.labels.numpy().reshape(size, -1)[order, 0]
        elif column is not None:
            if data.groups is None:
                raise InputError(f"partition.partition_by: the data has no column '{column}'.")
            columns[str(column)] = data.groups[order]
        table = import_extra("datasets", "partition.kind").Dataset.from_dict(columns)
        with (
            blame_input(f"partition.kind: {kind.__name__} failed", "Correct its options."),
            seeded(seed, "partition"),
        ):
            partitioner = kind(**options)
            partitioner.dataset = table
            shares = [
                partitioner.load_partition(n)[_ROW][:] for n in range(partitioner.num_partitions)
            ]
        if self.clients not in (None, len(shares)):
            logger.warning(
                "partition.clients has no effect: the partitioner gives %d.", len(shares)
            )
        owners = np.full(size, -1)
        for client, rows in enumerate(shares):
            if (owners[rows] >= 0).any():
                raise InputError(
                    "partition.kind: it gives a sample to two clients. Choose another."
                )
            owners[rows] = client
        return owners, len(shares)
