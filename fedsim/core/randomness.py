"""Random numbers as a hash of (seed, purpose, counters).

No generator carries state from one draw to the next, so a draw does not depend on the runtime,
on the number of workers, on what else was drawn, or on whether the run was resumed.
"""

import random
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

Integers = NDArray[np.int64]

GOLDEN_GAMMA = 0x9E3779B97F4A7C15
SPLITMIX_ROUNDS, SPLITMIX_SHIFT = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)), 31
# The state of PyTorch's CPU generator holds the Mersenne Twister's 624 words, 8 bytes each, here.
_TWISTER_BYTES = slice(24, 24 + 8 * 624)
_TWISTER_STEPS = np.arange(624, dtype=np.uint64) * np.uint64(GOLDEN_GAMMA)

GLOBAL_GENERATORS_LOCK = threading.RLock()
"""Held by a thread that lets the user's data code draw, while other threads train."""


def hashed(seed: int, purpose: str, *counters: ArrayLike) -> NDArray[np.uint64]:
    """64 random bits for each element of the broadcast `counters`; at least one dimension."""
    bits = _mix(int(seed))
    for counter in (zlib.crc32(purpose.encode()), *counters):
        if isinstance(bits, int) and isinstance(counter, int):  # far quicker than an array of one
            bits = _mix(bits ^ counter % 2**64)
        else:
            bits = _mix(np.uint64(bits) ^ np.atleast_1d(counter).astype(np.uint64))
    return np.array(bits, np.uint64, ndmin=1)


def _mix(bits: Any) -> Any:
    """The SplitMix64 step (Steele, Lea and Flood 2014), of an integer or of an array of uint64."""

    def wrapped(value: Any) -> Any:
        return value % 2**64 if isinstance(value, int) else value

    bits = wrapped(bits + GOLDEN_GAMMA)
    for shift, factor in SPLITMIX_ROUNDS:
        bits = wrapped((bits ^ (bits >> shift)) * factor)
    return bits ^ (bits >> SPLITMIX_SHIFT)


def uniform(seed: int, purpose: str, *counters: ArrayLike) -> NDArray[np.float64]:
    """A uniform number in [0, 1) for each element of the broadcast `counters`."""
    return uniform_from(hashed(seed, purpose, *counters))


def uniform_from(bits: NDArray[np.uint64]) -> NDArray[np.float64]:
    return (bits >> np.uint64(11)) / 2.0**53


def generator(seed: int, purpose: str, *counters: int) -> np.random.RandomState:
    """A generator for one job, such as a split. NumPy keeps `RandomState` streams frozen."""
    return np.random.RandomState(hashed(seed, purpose, *counters).view(np.uint32))


def choose(count: int, population: int, seed: int, purpose: str, *counters: int) -> Integers:
    """`count` distinct numbers below `population`, ascending, in time that follows `count`."""
    if 4 * count > population:
        keys = hashed(seed, purpose, *counters, np.arange(population))
        return np.sort(np.argsort(keys)[:count])
    draws = 2 * count
    while True:
        drawn = hashed(seed, purpose, *counters, np.arange(draws)) % np.uint64(population)
        distinct, first_seen = np.unique(drawn, return_index=True)
        if len(distinct) >= count:
            return np.sort(distinct[np.argsort(first_seen)[:count]]).astype(np.int64)
        draws *= 2


def seed_generator(generator: torch.Generator, seed: int) -> torch.Generator:
    """With all 64 bits of a client's seed. `manual_seed` alone takes 32 of them on a CPU.

    Among a million clients, about a hundred pairs would have the same 32 bits.
    """
    state = generator.manual_seed(seed).get_state()
    words = state.numpy()[_TWISTER_BYTES].view(np.uint64)
    words[:] = _mix(_TWISTER_STEPS + np.uint64(seed)) >> np.uint64(32)
    return generator.set_state(state)


def seed_global_generators(seed: int, device: torch.device) -> None:
    """For one client, seed the generators that code draws from without being handed one."""
    seed_generator(torch.default_generator, seed)
    np.random.seed(list(divmod(seed, 2**32)))
    _seed_python_and_gpu(seed, device)


def _seed_python_and_gpu(seed: int, device: torch.device) -> None:
    random.seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


def global_generator_states() -> tuple[object, ...]:
    """A value that changes with any draw from the global generators."""
    numpy_state: Any = np.random.get_state()
    torch_state = torch.get_rng_state().numpy().tobytes()
    return torch_state, random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]


@contextmanager
def borrowed_global_generators(device: torch.device) -> Iterator[None]:
    """Put the global generators back afterwards, so that the caller's own draws are unaffected."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch_state = torch.get_rng_state()
    gpu_state = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    try:
        yield
    finally:
        torch.set_rng_state(torch_state)
        if gpu_state is not None:
            torch.cuda.set_rng_state(gpu_state, device)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def seeded(
    seed: int, purpose: str, *counters: int, device: torch.device | None = None
) -> Iterator[None]:
    """Run a user's code with the global generators seeded for this purpose."""
    device = device or torch.device("cpu")
    with borrowed_global_generators(device):
        bits = int(hashed(seed, purpose, *counters)[0])
        torch.default_generator.manual_seed(bits)
        np.random.seed(bits % 2**32)
        _seed_python_and_gpu(bits, device)
        yield
