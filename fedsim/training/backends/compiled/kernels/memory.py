"""Moving numbers: between a job and a workspace, by indices, and from rows to columns."""

from fedsim.training.backends.compiled.llvm.emitter import (
    DOUBLE,
    LONG,
    Array,
    Double,
    Doubles,
    Emitter,
    Integers,
    Rest,
    Value,
)
from fedsim.training.backends.compiled.program import kernel
from fedsim.training.graphs.tracer import LARGEST_INTEGER

# Shuffled samples come from main memory, which serves several rows at once faster than one.
_ROWS_IN_FLIGHT = 5


def _copy_rows(
    k: Emitter, pairs: list[tuple[Array, Array]], length: Value, adds: bool = False
) -> None:
    def move(place: Value, mask: Value | None) -> None:
        for target, source in pairs:
            values = source.vector(place, mask)
            (target + place).store(values + target.vector(place, mask) if adds else values, mask)

    in_vectors = length / k.lanes * k.lanes
    for place in k.range(0, in_vectors, k.lanes):
        move(place, None)
    with k.when(in_vectors < length):
        move(in_vectors, k.first_lanes(length - in_vectors))


@kernel
def take_reals(
    k: Emitter,
    target: Array,
    size: Value,
    features: Value,
    source: Array,
    rows: Integers,
    first: Value,
    count: Value,
) -> None:
    """The source's rows `rows[first : first + count]`. The last one pads the batch to `size`."""
    for sample in k.range(0, size, _ROWS_IN_FLIGHT):
        samples = [k.minimum(sample + ahead, size - 1) for ahead in range(_ROWS_IN_FLIGHT)]
        taken = [rows[first + k.minimum(each, count - 1)] for each in samples]
        pairs = zip(samples, taken, strict=True)
        _copy_rows(k, [(target + s * features, source + r * features) for s, r in pairs], features)


@kernel
def take_integers(
    k: Emitter,
    target: Array,
    size: Value,
    features: Value,
    source: Integers,
    rows: Integers,
    first: Value,
    count: Value,
    fault: Integers,
) -> None:
    for sample in k.range(0, size):
        row = source + rows[first + k.minimum(sample, count - 1)] * features
        for place in k.range(0, features):
            value = row[place]
            target[sample * features + place] = value.to(k.real)
            with k.when((value > LARGEST_INTEGER) | (value < -LARGEST_INTEGER)):
                fault[0] = 1


@kernel
def begin_slice(
    k: Emitter,
    shares: Array,
    size: Value,
    count: Value,
    weight: Array,
    share: Double,
    slice_weight: Double,
    rate: Array,
    minus_lr: Double,
    step: Array,
    seed: Value,
    position: Value,
    seeds: Value,
    done: Value,
) -> None:
    """Put what a graph reads of the job into the workspace. `step` gets two integers."""
    for sample in k.range(0, size):
        shares[sample] = k.where(sample < count, 1 / count.to(k.real), 0)
    weight[0] = k.where(slice_weight > 0, slice_weight, share * count.to(DOUBLE)).to(k.real)
    rate[0] = minus_lr.to(k.real)
    integers = Array(k, step.raw, LONG)
    integers[0], integers[1] = seed, position
    with k.when(~seeds.equals(0)):
        integers[0], integers[1] = k.array(seeds, LONG)[done], 0


@kernel
def end_slice(
    k: Emitter, total: Doubles, loss: Array, weight: Array, fault: Integers, flag: Array
) -> None:
    total[0] += (loss[0] * weight[0]).to(DOUBLE)
    with k.when(flag[0] > 0):
        fault[0], flag[0] = 1, 0


@kernel
def put_rows(
    k: Emitter, target: Array, features: Value, source: Array, first: Value, count: Value
) -> None:
    """Copy the source's rows to the target's, from `first` on."""
    _copy_rows(k, [(target + first * features, source)], count * features)


@kernel
def gather_rows(
    k: Emitter,
    target: Array,
    table: Array,
    pitch: Value,
    indices: Array,
    count: Value,
    length: Value,
) -> None:
    for row in k.range(0, count):
        _copy_rows(k, [(target + row * length, table + indices[row].to(LONG) * pitch)], length)


@kernel
def add_rows(
    k: Emitter,
    source: Array,
    table: Array,
    pitch: Value,
    indices: Array,
    count: Value,
    length: Value,
) -> None:
    for row in k.range(0, count):
        pair = table + indices[row].to(LONG) * pitch, source + row * length
        _copy_rows(k, [pair], length, adds=True)


@kernel
def transpose(
    k: Emitter,
    target: Array,
    target_pitch: Value,
    source: Array,
    source_pitch: Value,
    rows: Value,
    columns: Value,
    outer: Rest,
    *,
    form: int,
) -> None:
    """The source's rows become the target's columns, in squares that fit the vectors.

    `form` counts further axes, each with its length, its stride in the target and in the source.
    """

    def nest(axes: list[list[Value]], into: Array, out_of: Array) -> None:
        if axes:
            length, to, by = axes[0]
            for index in k.range(0, length):
                nest(axes[1:], into + index * to, out_of + index * by)
            return
        for row in k.range(0, rows, k.lanes):
            down = k.first_lanes(rows - row)
            for column in k.range(0, columns, k.lanes):
                across, lines = k.first_lanes(columns - column), range(k.lanes)
                starts = [k.minimum(row + line, rows - 1) * source_pitch for line in lines]
                square = _turned(k, [out_of.vector(start + column, across) for start in starts])
                for line, values in enumerate(square):
                    with k.when(column + line < columns):
                        (into + (column + line) * target_pitch + row).store(values, down)

    nest([[outer.integer() for _ in range(3)] for _ in range(form)], target, source)


def _turned(k: Emitter, lines: list[Value]) -> list[Value]:
    """Interleaving the first half of the lines with the second, once for each bit of a place."""
    half = k.lanes // 2
    low = [lane // 2 + lane % 2 * k.lanes for lane in range(k.lanes)]
    for _ in range(half.bit_length()):
        pairs = zip(lines[:half], lines[half:], strict=True)
        lines = [k.shuffle(*pair, [n + up for n in low]) for pair in pairs for up in (0, half)]
    return lines
