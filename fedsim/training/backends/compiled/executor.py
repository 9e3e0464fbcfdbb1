"""A local run as jobs: one for each client and pass over its data, or window of such a pass."""

import numpy as np
import torch
from torch import Tensor

from fedsim.core.randomness import Integers
from fedsim.training.backends.compiled.compiler import Routine
from fedsim.training.backends.compiled.machine import Machine, Slicing, addresses
from fedsim.training.backends.compiled.program import JOB, Memory
from fedsim.training.batches import StepSamples
from fedsim.training.descent import Executor, Norms
from fedsim.training.gradient_rule import Rule, apply_rule
from fedsim.training.local_run import LocalProblem, LocalRun
from fedsim.training.settings import ClientSettings

# Under a strategy's rule, clients step in groups whose weights take this much, so that the few
# tensors of a step stay in the cache between the kernels and the rule.
_GROUP_BYTES = 16 * 2**20


class CompiledExecutor(Executor):
    """Between jobs, a client's weights wait in `result` and its optimiser's state in `moments`."""

    def __init__(
        self,
        machine: Machine,
        settings: ClientSettings,
        run: LocalRun,
        problem: LocalProblem,
        slicings: dict[bool, Slicing],
    ) -> None:
        """`slicings` are for training mode and for evaluation mode, as far as they are needed."""
        self._slicings, self._own_buffers = slicings, problem.buffers
        self._buffers = joined_buffers(problem.buffers, len(run.clients), machine.dtype)
        self._machine, self._settings, self._run = machine, settings, run
        self._penalty, self._rule = problem.terms.penalty, problem.rule
        self._starts = _by_rows(problem.start, (len(run.clients), machine.size))
        self._result = self._new_rows()
        curvature, offset = problem.terms.as_affine(settings.l2_penalty, self._starts)
        self._curvature = (
            np.zeros(len(run.clients)) if curvature is None else curvature.numpy(force=True).copy()
        )
        self._offset = None if offset is None else _by_rows(offset, self._starts.shape)
        has_terms = not (curvature is None and offset is None and self._penalty is None)
        self._is_bare_sgd = settings.is_plain_sgd and problem.trained is None and not has_terms
        self._taken = np.zeros(len(run.clients), np.int64)
        self._pointed_to: object = None
        """What the latest jobs have addresses of, which must outlive them."""
        self._moments = self._starts.new_empty(len(run.clients), machine.moments)

    def epoch(self, rows: Integers, epoch: int) -> None:
        run = self._run
        if self._rule is not None:
            most = max(torch.get_num_threads(), _GROUP_BYTES // self._starts[0].nbytes)
            for group in np.split(rows, range(most, len(rows), most)):
                if epoch == 0:
                    self._result[_as_slice(group)] = self._starts[_as_slice(group)]
                for selection in run.selections(group, epoch, 1):
                    self._follow(self._rule, group[: len(selection.counts)], selection)
            return
        # A strategy's own function is differentiated by PyTorch, between the steps.
        span = 1 if self._penalty else int(run.steps_per_epoch.max())
        for selection in run.selections(rows, epoch, span):
            active = rows[: len(selection.counts)]
            jobs = self._jobs(active, selection)
            self._take_steps(Routine.TRAIN, jobs, active, -(-selection.counts // run.width))
            run.work.loss_sum.numpy()[active] += jobs["loss"]

    def gradient_norms(self, rows: Integers, keeps: bool) -> Norms:
        self._tested, self._gradients = self._differentiate(rows, keeps)
        norms: Norms = self._tested["norm"][rows]
        return norms

    def step_along_gradient(self, rows: Integers) -> None:
        self._step_along(addresses(self._gradients, rows), rows)
        self._run.work.loss_sum.numpy()[rows] += self._tested["loss"][rows]

    def parameters(self, rows: Integers) -> Tensor:
        return self.weights()[rows]

    def weights(self) -> Tensor:
        """Those of all the clients, `[clients, P]`, and not a copy."""
        if len(unmoved := np.flatnonzero(self._taken == 0)):
            self._result[unmoved] = self._starts[unmoved]
        return self._result

    def return_buffers(self, buffers: Tensor | None = None) -> None:
        """Write them to the problem's."""
        sizes = [buffer[0].numel() for buffer in self._own_buffers]
        parts = (self._buffers if buffers is None else buffers).split(sizes, dim=1) if sizes else []
        for buffer, part in zip(self._own_buffers, parts, strict=True):
            buffer.copy_(part.view(buffer.shape))

    def sum_of_changes(self, groups: int, keeps: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        """One uncounted epoch on resident samples, which may be repeated.

        Returns the sum of size * (result - start), the losses, and the results if it `keeps` them.
        """
        run, sums = self._run, self._starts.new_zeros(groups, self._machine.size)
        rows = np.argsort(-run.steps, kind="stable")
        (selection,) = run.selections(rows, 0, int(run.steps.max()))
        jobs, results = self._jobs(rows, selection), self._new_rows() if keeps else None
        sizes, buffers = sums.new_tensor(run.sizes[:, None]), torch.empty_like(self._buffers)
        jobs["sum"] = addresses(sums, np.arange(len(rows)) % groups)
        jobs["weight"], jobs["buffers_out"] = addresses(sizes, rows), addresses(buffers, rows)
        jobs["result"] = 0 if results is None else addresses(results, rows)
        self._machine.run(Routine.TRAIN, jobs, self._slicings[True], groups)
        self.return_buffers(buffers)
        return sums.sum(dim=0), torch.from_numpy(jobs["loss"][np.argsort(rows)]), results

    def gradient(self) -> Tensor:
        _, gradients = self._differentiate(np.arange(len(self._starts)), True)
        decay = self._settings.l2_penalty
        return gradients.add_(self._starts, alpha=decay) if decay else gradients

    def _follow(self, rule: Rule, rows: Integers, selection: StepSamples) -> None:
        """One step, along what the rule makes of the batches' gradients."""
        places, work = np.arange(len(rows)), self._run.work
        prepared = self._jobs(rows, selection)
        before = self._buffers[rows]
        prepared["offset"], prepared["buffers_in"] = 0, addresses(before, places)

        def differentiate(at: Tensor, is_first: bool) -> Tensor:
            at, gradients, jobs = _by_rows(at, at.shape), at.new_empty(at.shape), prepared.copy()
            jobs["start"], jobs["gradient_out"] = (
                addresses(at, places),
                addresses(gradients, places),
            )
            jobs["buffers_out"] *= is_first
            self._machine.run(Routine.GRADIENT, jobs, self._slicings[True])
            if is_first:
                work.loss_sum.numpy()[rows] += jobs["loss"]
            return gradients

        gradients, further = apply_rule(rule, rows, self._result[_as_slice(rows)], differentiate)
        work.step_examples[rows] += further * selection.counts
        self._step(rows, gradients)

    def _step(self, rows: Integers, gradients: Tensor) -> None:
        """From the weights in `result`."""
        if self._is_bare_sgd:  # one pass over the weights, where a job would take four
            self._result[_as_slice(rows)] = self._result[_as_slice(rows)].sub_(
                gradients, alpha=self._run.lr
            )
            self._taken[rows] += 1
        else:
            gradients = _by_rows(gradients, gradients.shape)
            self._step_along(addresses(gradients, np.arange(len(rows))), rows)

    def _step_along(self, gradients: Memory, rows: Integers) -> None:
        jobs = self._jobs(rows)
        jobs["gradient_in"] = gradients
        jobs["step"] += 1
        self._take_steps(Routine.STEP, jobs, rows, np.ones_like(rows))

    def _take_steps(self, routine: Routine, jobs: Memory, rows: Integers, steps: Integers) -> None:
        jobs["result"] = addresses(self._result, rows)
        if self._machine.moments:
            kept = addresses(self._moments, rows)
            jobs["moments_in"] = kept * (self._taken[rows] > 0)
            jobs["moments_out"] = kept * (self._taken[rows] + steps < self._run.steps[rows])
        self._machine.run(routine, jobs, self._slicings[True])
        self._taken[rows] += steps

    def _differentiate(self, rows: Integers, keeps: bool) -> tuple[Memory, Tensor]:
        """By row, the last job with its loss and norm, and if it `keeps` them the gradients."""
        run, gradients = self._run, self._new_rows()
        rows = rows[np.argsort(-run.sizes[rows], kind="stable")]
        last, done = np.zeros(len(gradients), JOB), 0
        slicing = self._slicings[False]
        for selection in run.full_selections(rows, slicing.size):
            own = rows[: len(selection.counts)]
            jobs = self._jobs(own, selection)
            kept, sizes = addresses(gradients, own), run.sizes[own]
            jobs["buffers_out"], jobs["width"], jobs["remaining"] = 0, sizes, sizes
            jobs["loss"] = last["loss"][own]
            if self._machine.compiler.steps.model.task.sums_loss:  # see `Backend.slice_shares`
                jobs["slice_weight"] = np.minimum(self._settings.batch_sizes(sizes), sizes) / sizes
            jobs["gradient_in"], jobs["accumulates"] = kept * (done > 0), done > 0
            jobs["gradient_out"] = kept * (keeps | (done + selection.counts < sizes))
            self._machine.run(Routine.DIFFERENTIATE, jobs, slicing)
            last[own], done = jobs, done + selection.counts[0]
        return last, gradients

    def _jobs(self, rows: Integers, selection: StepSamples | None = None) -> Memory:
        """For training, and valid until the next call."""
        jobs, offset, inputs = np.zeros(len(rows), JOB), self._offset, None
        has_moved = self._taken[rows] > 0
        jobs["start"] = np.where(
            has_moved, *(addresses(t, rows) for t in (self._result, self._starts))
        )
        jobs["step"], jobs["curvature"] = self._taken[rows], self._curvature[rows]
        jobs["buffers_in"] = jobs["buffers_out"] = addresses(self._buffers, rows)
        jobs["minus_lr"], jobs["width"] = -self._run.lr, self._run.width
        if self._penalty is not None:
            with torch.enable_grad():
                leaf = self.weights().clone().requires_grad_()
                (extra,) = torch.autograd.grad(self._penalty(leaf).sum(), leaf)
            offset = (extra if offset is None else extra + offset).contiguous()
        if offset is not None:
            jobs["offset"] = addresses(offset, rows)
        if selection is not None:
            inputs = [
                self._machine.checked(n, getattr(selection, n)) for n in ("inputs", "targets")
            ]
            jobs["inputs"], jobs["targets"] = (values.data_ptr() for values in inputs)
            jobs["rows"] = addresses(torch.from_numpy(selection.rows), np.arange(len(rows)))
            jobs["samples"] = jobs["remaining"] = selection.counts
            jobs["seed"] = selection.seeds
        self._pointed_to = offset, inputs
        return jobs

    def _new_rows(self) -> Tensor:
        return self._starts.new_empty(self._starts.shape)


def joined_buffers(buffers: list[Tensor], clients: int, dtype: torch.dtype) -> Tensor:
    """As the kernels take them: `[clients, B]` of reals."""
    parts = [buffer.reshape(clients, -1).to(dtype) for buffer in buffers]
    return torch.cat([torch.empty(clients, 0, dtype=dtype), *parts], dim=1)


def _as_slice(rows: Integers) -> slice | Integers:
    """If they follow one another, so that indexing copies nothing."""
    return slice(rows[0], rows[0] + len(rows)) if (np.diff(rows) == 1).all() else rows


def _by_rows(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`[clients, P]` whose rows are contiguous, and may all be one."""
    values = values.detach().expand(shape)
    return values if values.stride(1) == 1 else values.contiguous()
