"""Plain PyTorch, one client after another. It takes any module, and defines the right answer."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from itertools import compress

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from fedsim.core.errors import InputError
from fedsim.core.randomness import GLOBAL_GENERATORS_LOCK, Integers, hashed, seed_global_generators
from fedsim.training.backends.base import Backend
from fedsim.training.backends.loop.optimizer import Optimizer
from fedsim.training.batch_loss import Runner
from fedsim.training.batches import ClientBatch
from fedsim.training.descent import Executor, Norms, drive
from fedsim.training.dropout import MaskKeys
from fedsim.training.gradient_rule import Rule, apply_rule
from fedsim.training.local_run import LocalProblem, LocalRun
from fedsim.training.model import Model
from fedsim.training.probing.attributes import changed
from fedsim.training.process import deterministic_kernels
from fedsim.training.settings import ClientSettings


class LoopBackend(Backend):
    def descend(self, run: LocalRun, problem: LocalProblem) -> Tensor:
        layout = self.model.layout
        result = problem.start.new_empty((len(run.clients), layout.parameters.size))
        test_gives_step = self.stopping_test_gives_step(run)
        for row in range(len(run.clients)):
            client = self.client(run, problem, row)
            with self._constants_watched(client.model), client.model.training_only(problem.trained):
                drive(client, run, problem, np.array([row]), test_gives_step)
            result[row] = layout.parameters.join(client.weights).detach().to(result.device)
            for buffer, name in zip(problem.buffers, layout.buffer_names, strict=True):
                value = client.model.with_loss.tensor(name).detach()
                buffer[row] = value.to(buffer.device).view(buffer.shape[1:])
        return result

    def gradient(self, run: LocalRun, problem: LocalProblem) -> Tensor:
        clients = (self.client(run, problem, row) for row in range(len(run.clients)))
        return torch.stack([client.full_gradient()[1] for client in clients])

    def backward_settings(self) -> AbstractContextManager[object]:
        return nullcontext()

    def client(self, run: LocalRun, problem: LocalProblem, row: int) -> "Client":
        return Client(self, self.model, run, problem, row)

    @cached_property
    def reference(self) -> Model:
        """A second module, on which a strategy's loss runs other models."""
        return self.model.copy_to(self.model.device)

    @contextmanager
    def _constants_watched(self, model: Model) -> Iterator[None]:
        """A module that branches may change a frozen parameter in a step that no probe took."""
        before = {} if model.traits.leaves_no_trace else model.unsent_fingerprints()
        yield
        if before and (names := changed(before, model.unsent_fingerprints())):
            raise InputError(
                f"model.name: training changed '{names[0]}', which is frozen or unsaved and was "
                "taken for a constant. Make it a buffer in the state_dict, to be averaged."
            )


class StrictLoop(LoopBackend):
    """On a GPU, attention's backward pass repeats its bits only if PyTorch is told to insist."""

    def backward_settings(self) -> AbstractContextManager[object]:
        return deterministic_kernels(self.model.device, "error")


def with_channels_last(model: Model, settings: ClientSettings) -> LoopBackend:
    """Large convolutions are faster so on a CPU, but a module that calls `view` cannot bear it."""
    for parameter in model.module.parameters():
        if parameter.requires_grad and parameter.dim() == 4:
            # A convolution's output takes its filters' layout, and so does all that follows.
            laid_out = torch.empty_like(parameter, memory_format=torch.channels_last)
            parameter.data = laid_out.copy_(parameter.detach())
    return LoopBackend(model, settings)


class Client(Executor):
    """One client's module, loaded with its weights and buffers."""

    def __init__(
        self, backend: LoopBackend, model: Model, run: LocalRun, problem: LocalProblem, row: int
    ) -> None:
        self._backend, self._settings = backend, backend.settings
        self._run, self._rows = run, np.array([row])
        layout, starts = backend.model.layout, problem.start.expand(len(run.clients), -1)
        self._terms_gradient = problem.terms.gradient_for(row, starts)
        self._packing = layout.parameters
        buffers = layout.join_buffers([buffer[row] for buffer in problem.buffers])
        self.model = model.at(starts[row], buffers)
        self._parameters, trained = self.weights, problem.trained
        self._is_trained = [trained is None or name in trained for name in self._packing.names]
        self._loss, self._rule = problem.loss, problem.rule
        self._reference = None if problem.loss is None else backend.reference

    @property
    def weights(self) -> list[Tensor]:
        return [self.model.with_loss.tensor(name) for name in self._packing.names]

    def epoch(self, rows: Integers, epoch: int) -> None:
        run, (row,) = self._run, rows
        loss_sum = run.work.loss_sum[row]
        for batch in run.batches(row, epoch, run.steps_in(epoch)[row]):
            self._zero_grad()
            loss_sum += self._follow(self._rule, batch) if self._rule else self._backward(batch)
            self._add_terms()
            self._step()

    def gradient_norms(self, rows: Integers, keeps: bool) -> Norms:
        self._tested_loss, gradient = self.full_gradient()
        return np.array([float(gradient.norm())])

    def step_along_gradient(self, rows: Integers) -> None:
        self._run.work.loss_sum[rows[0]] += self._tested_loss
        self._step()

    def parameters(self, rows: Integers) -> Tensor:
        return self._packing.join(self.weights).detach()[None]

    def full_gradient(self) -> tuple[Tensor, Tensor]:
        """The loss and the objective's gradient on all the data, which is also left in `grad`."""
        (row,), sizes = self._rows, self._run.sizes[self._rows]
        width, _ = self._backend.full_pass_shape(sizes)
        self._zero_grad()
        losses, scored = [], 0
        for batch in self._run.slices_of(row, width):
            scored += (own := self.model.task.scored(batch.samples.targets))
            (share,) = self._backend.slice_shares(np.array([own]), sizes)
            losses.append(self._backward(batch, float(share)))
        # How many are scored is known only now.
        correction = 1.0 if self.model.task.sums_loss else float(sizes[0] / max(scored, 1))
        for parameter in self._parameters if correction != 1 else ():
            parameter.grad = None if parameter.grad is None else correction * parameter.grad
        self._add_terms()
        return correction * torch.stack(losses).sum(), self._gradient()

    def _gradient(self) -> Tensor:
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters]
        return self._packing.join([gradient.to_dense() for gradient in gradients])

    def _follow(self, rule: Rule, batch: ClientBatch) -> Tensor:
        """Leave the rule's gradient in `grad`, and return the loss of its first evaluation."""
        model, reached = self.model, set[int]()
        weights, before = model.read()
        after, loss = before, torch.zeros((), device=model.device)

        def differentiate(at: Tensor, is_first: bool) -> Tensor:
            nonlocal after, loss
            model.write(at[0], before)
            self._zero_grad()
            found = self._backward(batch._replace(samples=batch.samples.clone()))
            reached.update(id(p) for p in self._parameters if p.grad is not None)
            if is_first:
                after, loss = model.read()[1], found
            return self._gradient()[None]

        shown = weights[None].to(self._backend.model.device, copy=True)
        gradient, further = apply_rule(rule, self._rows, shown, differentiate)
        self._run.work.step_examples[self._rows] += further * batch.size
        model.write(weights, after)
        parts = zip(
            self._parameters,
            self._packing.split(gradient[0].clone()),
            self._is_trained,
            strict=True,
        )
        for parameter, part, is_trained in parts:
            is_stepped = is_trained and (id(parameter) in reached or part.any())
            parameter.grad = part.to(parameter.device) if is_stepped else None
        return loss

    def _zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def _backward(self, batch: ClientBatch, share: float = 1.0) -> Tensor:
        model = self.model
        if not model.task.scored(batch.samples.targets):  # whose mean would not be a number
            return torch.zeros((), device=model.device)
        model.set_mode(batch.training, batch.size)
        may_draw = not model.traits.is_thread_safe or self._loss is not None
        autocasts = batch.training and self._settings.autocast is not None
        precision = (
            torch.autocast(model.device.type, torch.bfloat16) if autocasts else nullcontext()
        )
        with torch.enable_grad(), GLOBAL_GENERATORS_LOCK if may_draw else nullcontext():
            if may_draw:
                seed = int(hashed(0, "module", batch.seed)[0])
                seed_global_generators(seed, model.device)
            with precision, model.dropout(MaskKeys(np.array([batch.seed]))), model.recurrence():
                loss = self._forward(batch)
            loss = loss if share == 1 else share * loss
            if loss.requires_grad:  # a module may skip all its layers on some batch
                with self._backend.backward_settings():
                    loss.backward()
        return loss.detach().reshape(())

    def _forward(self, batch: ClientBatch) -> Tensor:
        own = self._runner(self.model)
        if self._loss is None:
            return own.loss(*batch.samples)
        return self._loss(batch.samples, int(self._rows[0]), own, self._other_model)

    def _other_model(self, parameters: Tensor, buffers: list[Tensor]) -> Runner:
        assert self._reference is not None
        model = self._reference.at(parameters, self._reference.layout.join_buffers(buffers))
        model.set_mode(False, 0)
        return self._runner(model)

    def _runner(self, model: Model) -> Runner:
        return Runner(model, model.with_loss)

    @torch.no_grad()
    def _add_terms(self) -> None:
        """Weight decay and the strategy's terms. Gradient hooks have seen the data's part alone."""
        for parameter in self._parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
            if parameter.grad is not None and self._settings.l2_penalty:
                parameter.grad = parameter.grad.add(parameter, alpha=self._settings.l2_penalty)
        if self._terms_gradient is not None:
            flat = self._packing.join(self._parameters).to(self._backend.model.device)
            extras = self._packing.split(self._terms_gradient(flat))
            pairs = zip(self._parameters, extras, strict=True)
            for parameter, extra in compress(pairs, self._is_trained):
                extra = extra.to(parameter.device)
                parameter.grad = extra if parameter.grad is None else parameter.grad + extra

    @cached_property
    def _optimizer(self) -> Optimizer:
        return Optimizer(self._parameters, self._settings, self._run.lr)

    def _step(self) -> None:
        if self._settings.clip_norm is not None:
            clip_grad_norm_(self._parameters, self._settings.clip_norm)
        self._optimizer.step()
