"""The `[partition]` section: which client owns each training sample."""

import logging
from abc import abstractmethod

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from fedsim.core.errors import InputError, abridge
from fedsim.core.options import Options
from fedsim.core.randomness import Integers, generator
from fedsim.data.dataset import Dataset
from fedsim.data.source import Wanted

logger = logging.getLogger(__name__)


class Partition(Options):
    clients: PositiveInt | None
    test_fraction: float = Field(0.0, ge=0, lt=1)
    """The share of each client's samples in its local test set, for the `personal_` metrics."""
    validation_fraction: float = Field(0.0, ge=0, lt=1)
    """The share of the rest in its local validation set, by which a sweep is tuned."""

    @property
    def fractions(self) -> dict[str, float]:
        """Of the parts that each client holds out."""
        given = {"test": self.test_fraction, "validation": self.validation_fraction}
        return {split: fraction for split, fraction in given.items() if fraction}

    def wanted(self, seed: int) -> Wanted:
        return Wanted(seed, None, self.clients)

    @abstractmethod
    def split(self, data: Dataset, seed: int) -> tuple[Integers, int]:
        """The owner of each training sample, and the number of clients.

        A sample that no client gets has the owner -1.
        """

    def shifted(self, data: Dataset, owners: Integers, seed: int) -> Dataset:
        """The fitted data, with whatever the partition does to each client's inputs."""
        return data


def require_labels(data: Dataset, kind: str) -> None:
    if not data.spec.has_labels:
        raise InputError(
            f'partition.kind: "{kind}" needs targets, and one for each sample. Use "iid", '
            '"quantity" or "column".'
        )


class _RandomPartition(Partition):
    clients: PositiveInt = 10
    """How many clients; at most one for each training sample."""

    def split(self, data: Dataset, seed: int) -> tuple[Integers, int]:
        self._require(len(data.train), 1, "partition.clients")
        return self._assign(data, generator(seed, "partition")), self.clients

    def unused_options(self) -> dict[str, str]:
        others = [option for option in self.option_names() if option not in Partition.model_fields]
        return dict.fromkeys(others if self.clients == 1 else [], "one client gets every sample")

    @abstractmethod
    def _assign(self, data: Dataset, random: RandomState) -> Integers: ...

    def _require(self, samples: int, each: int, key: str) -> None:
        if self.clients * each > samples:
            also = "" if key == "partition.clients" else f", or {key} to {samples // self.clients}"
            raise InputError(
                f"{key}: {self.clients:,} clients with at least {each:,} each need "
                f"{self.clients * each:,} training samples, and there are {samples:,}. "
                f"Lower partition.clients to {samples // each:,}{also}."
            )


class Iid(_RandomPartition):
    """Equal random shares."""

    def _assign(self, data: Dataset, random: RandomState) -> Integers:
        return random.permutation(len(data.train)) % self.clients


class Shards(_RandomPartition):
    """Samples sorted by target and cut into equal shards, a few to each client."""

    shards_per_client: PositiveInt = 2
    """Roughly the number of classes that a client sees."""

    def _assign(self, data: Dataset, random: RandomState) -> Integers:
        require_labels(data, "shards")
        samples, shards = len(data.train), self.clients * self.shards_per_client
        self._require(samples, self.shards_per_client, "partition.shards_per_client")
        by_target = np.argsort(data.train.labels.numpy().reshape(samples, -1)[:, 0], kind="stable")
        shard_owners = random.permutation(shards) % self.clients
        owners = np.empty(samples, np.int64)
        owners[by_target] = shard_owners[np.arange(samples) * shards // samples]
        return owners


class _Skewed(_RandomPartition):
    alpha: PositiveFloat = 0.5
    """The Dirichlet concentration: the smaller, the more the clients differ."""
    min_samples: NonNegativeInt = 1
    """The fewest samples that a client may hold."""

    def _counts(
        self, samples: int, random: RandomState, full: NDArray[np.bool_] | None = None
    ) -> Integers:
        """`samples` divided in Dirichlet proportions among the clients that are not `full`."""
        # Gamma(a) = Gamma(a + 1) U^(1/a), in logarithms because a small alpha underflows.
        logs = np.log(random.gamma(self.alpha + 1, size=self.clients))
        logs += np.log1p(-random.random_sample(self.clients)) / self.alpha
        logs = logs if full is None else np.where(full, -np.inf, logs)
        weights: NDArray[np.float64] = np.exp(logs - logs.max()).cumsum()
        ends: Integers = np.rint(weights / weights[-1] * samples).astype(np.int64)
        return np.diff(ends, prepend=0)


class Dirichlet(_Skewed):
    """Label skew: each class is divided among the clients in Dirichlet proportions."""

    capped: bool = False
    """Whether a client that has an equal share of all samples gets none of the remaining classes,
    as in NIID-Bench and PFLlib."""

    def _assign(self, data: Dataset, random: RandomState) -> Integers:
        require_labels(data, "dirichlet")
        if not data.spec.classes:
            raise InputError(
                'partition.kind: "dirichlet" divides classes, and this is a regression or has '
                "lists of labels. "
                'Use "shards" to skew the targets, or "quantity" to skew the sizes.'
            )
        self._require(len(data.train), self.min_samples, "partition.min_samples")
        labels = data.train.labels.numpy()
        owners, sizes = np.empty(len(labels), np.int64), np.zeros(self.clients, np.int64)
        for label in np.unique(labels):
            members = random.permutation(np.flatnonzero(labels == label))
            full = sizes * self.clients >= len(labels) if self.capped else None
            sizes += (counts := self._counts(len(members), random, full))
            owners[members] = np.repeat(np.arange(self.clients), counts)
        return self._top_up(owners, labels, random)

    def _top_up(self, owners: Integers, labels: Integers, random: RandomState) -> Integers:
        """Give small clients samples that large ones can spare. Redrawing might never end."""
        sizes = np.bincount(owners, minlength=self.clients)
        needs = np.maximum(self.min_samples - sizes, 0)
        by_owner = np.lexsort((random.random_sample(len(owners)), owners))
        rank = np.arange(len(owners)) - np.repeat(sizes.cumsum() - sizes, sizes)
        moved = random.permutation(by_owner[rank >= self.min_samples])[: needs.sum()]
        # They are assigned class by class, so that a topped-up client stays skewed too.
        moved = moved[np.argsort(labels[moved], kind="stable")]
        owners[moved] = np.repeat(np.arange(self.clients), needs)
        return owners


class Quantity(_Skewed):
    """Quantity skew: random samples, in Dirichlet-distributed amounts."""

    def _assign(self, data: Dataset, random: RandomState) -> Integers:
        self._require(len(data.train), self.min_samples, "partition.min_samples")
        spare = len(data.train) - self.clients * self.min_samples
        sizes = self.min_samples + self._counts(spare, random)
        return random.permutation(np.repeat(np.arange(self.clients), sizes))


class Counts(Partition):
    """A table says how many samples of each class each client gets, as in a published split."""

    counts: tuple[tuple[NonNegativeInt, ...], ...] = ()
    """A row for each client and a column for each class. The samples are drawn at random, and
    those left over go to no client."""
    clients: PositiveInt | None = None
    """Not needed: the rows decide."""

    def unused_options(self) -> dict[str, str]:
        return {"clients": "partition.counts has a row for each client"}

    def split(self, data: Dataset, seed: int) -> tuple[Integers, int]:
        require_labels(data, "counts")
        classes = data.spec.classes
        if not classes:
            raise InputError(
                'partition.kind: "counts" divides classes, and this is a regression or has lists '
                'of labels. Use "shards".'
            )
        if {len(row) for row in self.counts} != {len(classes)} or not any(map(any, self.counts)):
            raise InputError(
                f"partition.counts: give a row for each client, with its number of samples of each "
                f"of the {len(classes)} classes ({abridge(classes, 4)})."
            )
        random, labels = generator(seed, "partition"), data.train.labels.numpy()
        owners = np.full(len(labels), -1)
        for label, counts in enumerate(zip(*self.counts, strict=True)):
            members = random.permutation(np.flatnonzero(labels == label))
            if sum(counts) > len(members):
                raise InputError(
                    f"partition.counts: the clients ask for {sum(counts):,} samples of class "
                    f"'{classes[label]}', and there are {len(members):,}. Lower that column."
                )
            owners[members[: sum(counts)]] = np.repeat(np.arange(len(counts)), counts)
        return owners, len(self.counts)


class Column(Partition):
    """One client for each value in a column of the data, in sorted order."""

    column: str = "client"
    """The column that names each row's client. It is not a feature."""
    clients: PositiveInt | None = None
    """Not needed: the column decides. An analytic objective is made for this many clients."""

    def wanted(self, seed: int) -> Wanted:
        return Wanted(seed, self.column, self.clients)

    def split(self, data: Dataset, seed: int) -> tuple[Integers, int]:
        if data.groups is None:
            raise InputError(
                'partition.kind: "column" needs a table, or other data that has the '
                'column. For this data use "iid", "shards", "dirichlet" or "quantity".'
            )
        clients = int(data.groups.max()) + 1
        if data.spec.kind == "objective":
            if self.column != Column().column:
                logger.warning("partition.column has no effect: an objective has no columns.")
        elif self.clients not in (None, clients):
            logger.warning(
                "partition.clients has no effect: the column '%s' gives %s clients.",
                self.column,
                f"{clients:,}",
            )
        return data.groups, clients
