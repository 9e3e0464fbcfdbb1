"""One pass over a split, which checks every sample and finds what the samples have in common."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim.core.errors import InputError
from fedsim.core.limits import require_memory
from fedsim.core.randomness import global_generator_states, seeded
from fedsim.data.lazy.collation import Collation
from fedsim.data.lazy.reader import Reader, crc_of
from fedsim.data.lazy.store import LazySamples
from fedsim.data.samples import Collated, Samples, SampleStore

logger = logging.getLogger(__name__)

# These are constants, and not shares of the memory, so that all machines treat a scenario alike.
MOST_VALUES_IN_MEMORY = 200_000_000
_LOADED_ELSEWHERE_FROM_BYTES = 16 * 2**20
_BLOCK_BYTES, _MOST_IN_A_BLOCK = 8 * 2**20, 256
SPLIT_WORDS = {"train": "training", "test": "test", "validation": "validation"}


@dataclass
class Survey:
    first: Collated
    """A batch of the first samples."""
    ignore_index: int
    size: int = 0
    ragged: set[str] = field(default_factory=set)
    """Which of "inputs" and "targets" differ in shape."""
    input_range: tuple[float, float] = (math.inf, -math.inf)
    target_range: tuple[float, float] = (math.inf, -math.inf)
    has_whole_targets: bool = True
    has_ignored_targets: bool = False
    is_repeatable: bool = True
    names: tuple[str | None, str | None] = (None, None)
    """See `Collation.names`."""
    clients: list[Any] = field(default_factory=list)
    """Each sample's value of the partition's column, if the samples have it."""
    store: SampleStore = field(init=False)

    @property
    def has_one_input(self) -> bool:
        """Whether that is a tensor of one shape."""
        return isinstance(self.first.inputs, Tensor) and "inputs" not in self.ragged

    @classmethod
    def of_tensors(cls, samples: Samples, ignore_index: int) -> "Survey":
        survey = cls(Collated(*samples[:2].tensors), ignore_index)
        survey.add(Collated(*samples.tensors), len(samples))
        survey.store = samples
        return survey

    def add(self, batch: Collated, count: int) -> None:
        *inputs, targets = batch.leaves()
        # Of several inputs, one may be a mask that holds infinities.
        for name, values in [("target", targets)] + [("input", inputs[0])] * (len(inputs) == 1):
            if values.is_floating_point() and not values.sum(dtype=torch.float64).isfinite():
                row = int((~values.isfinite()).reshape(len(values), -1).any(dim=1).nonzero()[0])
                raise InputError(
                    f"data.name: {name} {self.size + row} is not finite. Correct or remove the "
                    "sample."
                )
        *firsts, first_targets = self.first.leaves()
        if [v.shape[1:] for v in inputs] != [v.shape[1:] for v in firsts]:
            self.ragged.add("inputs")
        if targets.shape[1:] != first_targets.shape[1:]:
            self.ragged.add("targets")
        if isinstance(batch.inputs, Tensor) and batch.inputs.is_floating_point():
            self.input_range = _widened(self.input_range, batch.inputs)
        values = targets if targets.is_floating_point() else targets.long()
        scored = values[values != self.ignore_index]
        self.target_range = _widened(self.target_range, scored)
        self.has_whole_targets &= bool((scored == scored.long()).all())
        self.has_ignored_targets |= scored.numel() < targets.numel()
        self.size += count


def survey(reader: Reader, in_memory: bool | None) -> Survey:
    """Its store is in memory if that changes nothing and is small enough, or if it is asked for."""
    size, collation = len(reader.dataset), reader.collation
    if not size:
        raise InputError(f"data.name: the {reader.split} Dataset is empty. Check where it reads.")
    samples, first, _, _ = _read_block(reader, 0, min(size, 2))
    found = Survey(first, collation.ignore_index, names=collation.names(samples))
    sample_bytes = sum(values.nbytes for values in first.leaves()) // len(samples) + 1
    values = size * sum(values.numel() for values in first.leaves()) // len(samples)
    step = min(max(1, _BLOCK_BYTES // sample_bytes), _MOST_IN_A_BLOCK)
    keeps = values <= MOST_VALUES_IN_MEMORY if in_memory is None else in_memory
    if keeps:
        require_memory(2 * size * sample_bytes, "data.in_memory: the samples", "Set it to false.")
    elif values > MOST_VALUES_IN_MEMORY:
        logger.info("Checking the %s %s samples once.", f"{size:,}", reader.split)
    # Plain numbers, since a small tensor kept from each block stops its memory from being reused.
    labels: list[float] = []
    blocks, label_type, checksum, total = [], first.targets.dtype, 0, 0
    for start in range(0, size, step):
        samples, batch, padded, draws = _read_block(reader, start, min(size, start + step))
        found.add(batch, len(samples))
        found.ragged |= padded | ({"inputs"} if collation.collate else set())
        reader.is_random |= draws
        checksum, total = crc_of(batch, checksum), total + sum(v.nbytes for v in batch.leaves())
        if not start and not _is_repeatable(reader, len(samples), checksum):
            reader.is_random, reader.reopen, found.is_repeatable = True, None, False
        if isinstance(samples[0], Mapping) and collation.client_column in samples[0]:
            found.clients += [sample[collation.client_column] for sample in samples]
        if batch.targets.dtype != label_type:
            label_type = torch.promote_types(label_type, batch.targets.dtype)
        if collation.collate is None:
            labels += _labels(batch.targets, len(samples))
        else:  # which may reorder a batch
            with seeded(0, "survey", start):
                labels += [_labels(collation([sample]).targets, 1)[0] for sample in samples]
        keeps &= found.has_one_input and not found.ragged and (in_memory or not reader.is_random)
        if keeps:
            blocks.append(batch)
    if keeps:
        found.store = Samples(*map(torch.cat, zip(*blocks, strict=True)))
        return found
    if in_memory:
        logger.warning("data.in_memory has no effect: the samples are not two tensors' rows.")
    reader.is_large = total > _LOADED_ELSEWHERE_FROM_BYTES
    reader.reopen = reader.reopen if values > MOST_VALUES_IN_MEMORY else None
    checksum *= found.is_repeatable
    known = torch.tensor(labels, dtype=label_type)
    found.store = LazySamples(
        reader, np.arange(size), known, total // size, checksum, not found.ragged
    )
    return found


def mention_padding(found: Survey, collation: Collation) -> None:
    if "inputs" in found.ragged and collation.collate is None:
        logger.warning(
            "The inputs differ in shape, so each batch is padded at the end: with zeros, or for a "
            "model of transformers with its padding token. For another way, set data.collate."
        )


def _read_block(
    reader: Reader, start: int, stop: int
) -> tuple[list[Any], Collated, set[str], bool]:
    """The samples, their batch, what was padded, and whether random numbers were drawn."""
    with seeded(0, "survey", start):
        before = global_generator_states()
        samples = [reader.sample(index) for index in range(start, stop)]
        return samples, *reader.collation.join(samples), global_generator_states() != before


def _is_repeatable(reader: Reader, count: int, checksum: int) -> bool:
    if crc_of(_read_block(reader, 0, count)[1]) == checksum:
        return True
    logger.warning(
        "The %s Dataset gives two results for one index and seed, so this run cannot be repeated "
        "or resumed exactly. Draw from the global generators of torch, numpy or random, which are "
        "seeded.",
        reader.split,
    )
    return False


def _labels(targets: Tensor, count: int) -> list[float]:
    """The first number of each target, which is all that a partition looks at."""
    if len(targets) != count or not targets.numel():
        return [0] * count
    return targets.reshape(count, -1)[:, 0].tolist()


def _widened(span: tuple[float, float], values: Tensor) -> tuple[float, float]:
    if not values.numel():
        return span
    low, high = values.aminmax()
    return min(span[0], float(low)), max(span[1], float(high))
