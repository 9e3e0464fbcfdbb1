"""Moving numbers."""

from collections.abc import Iterator

from fedsim.training.backends.compiled.llvm.emitter import Array, Double, Emitter, Integers, Value
from fedsim.training.backends.compiled.program import kernel

COPY_AXES = 4
# Shuffled samples come from main memory, which serves several rows at once faster than one.
_ROWS_IN_FLIGHT = 5


def _strided(k: Emitter, outermost: Value, axes: Array) -> Iterator[tuple[Value, Value, bool]]:
    """The target's and the source's place of each number, or of each vector of them.

    `axes` has the length, the target's stride and the source's for each of four axes. `outermost`
    replaces the first length.
    """
    lengths, to, by = ([axes[3 * axis + part] for axis in range(COPY_AXES)] for part in range(3))
    is_contiguous = (to[3] * by[3]).equals(1)
    in_vectors = k.where(is_contiguous, lengths[3] / k.lanes * k.lanes, 0)
    for h in k.range(0, outermost):
        for i in k.range(0, lengths[1]):
            for j in k.range(0, lengths[2]):
                into, out_of = (h * step[0] + i * step[1] + j * step[2] for step in (to, by))
                for place in k.range(0, in_vectors, k.lanes):
                    yield into + place, out_of + place, True
                for place in k.range(in_vectors, lengths[3]):
                    yield into + place * to[3], out_of + place * by[3], False


@kernel
def copy(k: Emitter, target: Array, source: Array, outermost: Value, axes: Integers) -> None:
    for into, out_of, is_vector in _strided(k, outermost, axes):
        target[into] = source.vector(out_of) if is_vector else source[out_of]


@kernel
def add_change(
    k: Emitter,
    target: Array,
    source: Array,
    outermost: Value,
    axes: Integers,
    start: Array,
    weight: Double,
) -> None:
    """target += weight * (source - start), where `start` is laid out as the target is."""
    factor = weight.to(k.real)
    for into, out_of, is_vector in _strided(k, outermost, axes):
        read = Array.vector if is_vector else Array.__getitem__
        target[into] = k.fma(factor, read(source, out_of) - read(start, into), read(target, into))


@kernel
def gather(
    k: Emitter,
    target: Array,
    pitch: Value,
    source: Array,
    features: Value,
    rows: Integers,
    first: Value,
    count: Value,
) -> None:
    """Copy the source's rows `rows[first : first + count]`."""
    in_vectors = features / k.lanes * k.lanes
    for sample in k.range(0, count, _ROWS_IN_FLIGHT):
        samples = [k.minimum(sample + ahead, count - 1) for ahead in range(_ROWS_IN_FLIGHT)]
        pairs = [(target + s * pitch, source + rows[first + s] * features) for s in samples]
        for place in k.range(0, in_vectors, k.lanes):
            for into, out_of in pairs:
                into[place] = out_of.vector(place)
        for place in k.range(in_vectors, features):
            for into, out_of in pairs:
                into[place] = out_of[place]


@kernel
def scatter(
    k: Emitter,
    target: Array,
    features: Value,
    source: Array,
    pitch: Value,
    first: Value,
    count: Value,
) -> None:
    """Copy the source's rows to the target's, from `first` on."""
    for sample in k.range(0, count):
        into, out_of = target + (first + sample) * features, source + sample * pitch
        for place in k.range(0, features):
            into[place] = out_of[place]


@kernel
def clear(k: Emitter, values: Array, count: Value) -> None:
    for place in k.range(0, count, k.lanes):
        values[place] = k.splat(0)


@kernel
def multiply(k: Emitter, values: Array, factors: Array, count: Value) -> None:
    for place in k.range(0, count, k.lanes):
        values[place] = values.vector(place) * factors.vector(place)
