"""The driver: takes one client after another through its steps, by interpreting programs."""

from fedsim.training.backends.compiled.llvm.emitter import (
    DOUBLE,
    LONG,
    Array,
    Emitter,
    Integers,
    Value,
    Variable,
)
from fedsim.training.backends.compiled.program import MOST_ARGUMENTS, PLACES, kernel


@kernel
def drive(
    k: Emitter,
    jobs: Integers,
    count: Value,
    groups: Value,
    taken: Integers,
    workspace: Value,
    begin: Integers,
    each_step: Integers,
    end: Integers,
) -> None:
    """Threads take groups of jobs by the counter `taken`. Each has a workspace of its own.

    A group holds the jobs whose numbers are equal modulo `groups`, and they run in turn.
    """
    for _ in k.range(0, groups):
        group = taken.take_next()
        for index in k.range(k.where(group < groups, group, count), count, groups):
            job = jobs + index * len(PLACES)
            job[PLACES["workspace"]] = workspace
            _run(k, begin, job)
            _steps(k, job, each_step)
            _run(k, end, job)


def _steps(k: Emitter, job: Array, each_step: Array) -> None:
    samples, width, remaining, most = (
        job[PLACES[name]] for name in ("samples", "width", "remaining", "slice")
    )

    def advance(name: str, amount: Value | int) -> None:
        job[PLACES[name]] = job[PLACES[name]] + amount

    for first in k.range(0, samples, width):
        size = k.minimum(samples - first, width)
        job[PLACES["share"]] = 1 / k.minimum(remaining - first, width).to(DOUBLE)
        advance("step", 1)
        for position in k.range(0, size, most):
            batch = k.minimum(size - position, most)
            job[PLACES["position"]], job[PLACES["batch"]] = position, batch
            _run(k, k.array(k.array(job[PLACES["programs"]], LONG)[batch], LONG), job)
            advance("done", batch)
            job[PLACES["accumulates"]] = 1
        _run(k, each_step, job)
        advance("seed", 1)
        job[PLACES["accumulates"]] = 0


def _run(k: Emitter, program: Array, job: Array) -> None:
    """See `Program` for the table."""
    arguments, cursor = k.scratch(MOST_ARGUMENTS), Variable(k.constant(1, LONG))
    for _ in k.range(0, program[0]):
        call = program + cursor.value
        with k.when(k.where(job[call[1]].equals(0), call[2], 1 - call[2]) > 0):
            for place in k.range(0, call[3]):
                argument = call + 4 + 3 * place
                arguments[place] = argument[0] + argument[1] * job[argument[2]]
            k.call(call[0], arguments, k.constant(0))
        cursor.value += 4 + 3 * call[3]
