"""Tasks: what a model's outputs are for, as a loss and as metrics."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, is_dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsim.training.calling import Call, loss_in

Loss = Callable[[Any, Tensor], Tensor]


def output_tensors(outputs: Any) -> list[Tensor]:
    """The tensors that a module returned, in order. One that is named `logits` comes first."""
    if isinstance(outputs, Tensor):
        return [outputs]
    if isinstance(outputs, SimpleNamespace) or (
        is_dataclass(outputs) and not isinstance(outputs, Mapping)
    ):
        outputs = vars(outputs)
    elif hasattr(outputs, "_asdict"):
        outputs = outputs._asdict()
    if isinstance(outputs, Mapping):
        outputs = [outputs[name] for name in sorted(outputs, key=lambda name: name != "logits")]
    parts = outputs if isinstance(outputs, list | tuple) else []
    return [tensor for part in parts for tensor in output_tensors(part)]


def binary_cross_entropy(outputs: Any, targets: Tensor) -> Tensor:
    """For samples with any number of labels, whose targets have a 0 or 1 for each class."""
    return functional.binary_cross_entropy_with_logits(output_tensors(outputs)[0], targets)


@dataclass(frozen=True)
class Argmax:
    """Predicts the class of the largest score, or with `sign` -1 of the smallest."""

    sign: int = 1
    first_label: int = 0
    """The label of the first column."""

    def hits(self, scores: Tensor, targets: Tensor) -> Tensor:
        labels = targets.argmax(dim=1) if targets.dim() > 1 else targets
        return (self.labels(scores) == labels).sum()

    def labels(self, scores: Tensor) -> Tensor:
        return (scores.argmax(dim=1) if self.sign > 0 else scores.argmin(dim=1)) + self.first_label


@dataclass(frozen=True)
class Threshold:
    """Predicts the label 1 for each score above `level`. A sample counts by its share of hits."""

    level: float

    def hits(self, scores: Tensor, targets: Tensor) -> Tensor:
        right = (scores.reshape(targets.shape) > self.level) == (targets > 0.5)
        return right.sum(dtype=torch.float64) * len(targets) / targets.numel()

    def labels(self, scores: Tensor) -> Tensor:
        return (scores > self.level).long()


Decision = Argmax | Threshold


@dataclass(frozen=True)
class Task(ABC):
    user_loss: Loss | None = None
    """Replaces the task's own loss. It returns the batch's mean, unless `sums_loss`."""
    output: int = 0
    """Which of the module's `output_tensors` holds its scores or predictions."""
    _: KW_ONLY
    call: Call = field(default_factory=Call)
    target_shape: tuple[int, ...] = ()
    """In which the user's loss takes a sample's targets, if not as a row."""
    sums_loss: bool = False
    """Whether the user's loss returns the batch's sum. It is trained on as it is."""

    @property
    def given_loss(self) -> Loss | None:
        """The user's loss, as a function of the targets in the form that batches have."""
        loss, shape = self.user_loss, self.target_shape
        if loss is None or not shape:
            return loss
        return lambda outputs, targets: loss(outputs, targets.reshape(len(targets), *shape))

    @property
    def per_example(self) -> bool:
        """Whether the loss is known for each example, so that padding can be masked out."""
        return self.user_loss is None and not self.call.returns_loss

    @property
    def gives_predictions(self) -> bool:
        """Whether the scores estimate regression targets."""
        return False

    @abstractmethod
    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Each example's loss."""

    @abstractmethod
    def totals(self, outputs: Any, targets: Tensor) -> dict[str, Tensor]:
        """Metrics other than the loss, summed over the examples so that they can be pooled."""

    def scores(self, outputs: Any) -> Tensor:
        scores = output_tensors(outputs)[self.output]
        autocasts = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
        return scores.to(torch.promote_types(scores.dtype, torch.float32)) if autocasts else scores

    def scored(self, targets: Tensor) -> int:
        """How many terms a batch's mean loss has."""
        return len(targets)

    def scored_pairs(self, outputs: Any, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The scores and the targets, with a row for each of those terms."""
        return self.scores(outputs), targets

    def finish(self, means: dict[str, float]) -> dict[str, float]:
        """The metrics to report, from the pooled means of `totals` and of the loss."""
        return means

    def batch_loss(self, outputs: Any, targets: Tensor, shares: Tensor | None = None) -> Tensor:
        """The mean loss. `shares` weighs the examples of a padded batch, and is zero on padding."""
        if (loss := self.given_loss) is not None:
            return loss(outputs, targets)
        if self.call.returns_loss and (own := loss_in(outputs)) is not None:
            return own
        return self.mean_loss(outputs, targets, shares)

    def mean_loss(self, outputs: Any, targets: Tensor, shares: Tensor | None) -> Tensor:
        """Of the task's own `losses`."""
        losses = self.losses(*self.scored_pairs(outputs, targets))
        return losses.mean() if shares is None else (losses * shares).sum()

    def objective(
        self, module: nn.Module, inputs: Any, targets: Tensor, shares: Tensor | None
    ) -> Tensor:
        """What a client minimises on a batch. A task with a regulariser adds it here."""
        return self.batch_loss(self.call(module, inputs, targets), targets, shares)

    def score(self, outputs: Any, targets: Tensor) -> dict[str, float]:
        """The loss and the metrics, each summed over a batch, and its `count`."""
        sums, count = self.totals(outputs, targets), self.scored(targets)
        loss = self.batch_loss(outputs, targets.clone()).double() if count else torch.zeros(())
        sums["loss"] = loss if self.sums_loss else loss * count
        return {name: float(value) for name, value in sums.items()} | {"count": count}

    def metrics(self, *scores: dict[str, float]) -> dict[str, float]:
        """Pool results of `score`, so that every sample counts once wherever it lives."""
        totals = added(scores)
        if not (count := totals.pop("count")):
            return {}
        return self.finish({name: totals[name] / count for name in ("loss", *totals)})


def added(scores: Iterable[dict[str, float]]) -> dict[str, float]:
    totals: Counter[str] = Counter()
    for score in scores:
        totals.update(score)
    return {"count": 0, **totals}


@dataclass(frozen=True)
class Classification(Task):
    decision: Decision | None = Argmax()
    """How scores give classes. Without one there is no accuracy."""

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return -functional.log_softmax(outputs, dim=1).gather(1, targets[:, None])[:, 0]

    def totals(self, outputs: Any, targets: Tensor) -> dict[str, Tensor]:
        if self.decision is None:
            return {}
        return {"accuracy": self.decision.hits(*self.scored_pairs(outputs, targets))}


@dataclass(frozen=True)
class Regression(Task):
    factor: float = 1.0
    """1 for the mean squared error, 1/2 for the least-squares convention."""
    target_scale: tuple[float, ...] = (1.0,)
    """Turns errors back into the targets' own units."""
    predicts_targets: bool = True
    """If not, as with logits, their distance from the targets is no error and is not reported."""
    decision: Decision | None = None
    """Where the targets are labels of 0 and 1, how scores give them."""

    @property
    def gives_predictions(self) -> bool:
        return self.predicts_targets

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.factor * (outputs.reshape(targets.shape) - targets).square().mean(dim=1)

    def totals(self, outputs: Any, targets: Tensor) -> dict[str, Tensor]:
        totals = {}
        if self.decision is not None:
            totals["accuracy"] = self.decision.hits(self.scores(outputs), targets)
        if self.predicts_targets:
            scale = torch.tensor(self.target_scale, dtype=torch.float64, device=targets.device)
            scores, wanted = self.scored_pairs(outputs, targets)
            errors = (scores.reshape(wanted.shape) - wanted) * scale
            totals["squared_error"] = errors.square().mean(dim=1).sum()
        return totals

    def finish(self, means: dict[str, float]) -> dict[str, float]:
        metrics = dict(means)
        if "squared_error" in metrics:
            metrics["rmse"] = metrics.pop("squared_error") ** 0.5
        return metrics


@dataclass(frozen=True)
class Likelihood(Task):
    """The module returns each input's log-density. Targets are not used."""

    log_volume: float = 0.0
    """Turns a density of scaled inputs back into one in the data's own units."""

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.log_volume - outputs

    def totals(self, outputs: Any, targets: Tensor) -> dict[str, Tensor]:
        return {}


@dataclass(frozen=True, kw_only=True)
class Objective(Task):
    """An analytic function of the model's output. A sample's target holds its coefficients."""

    function: Callable[[Tensor, Tensor], Tensor]
    minimum: float
    """The least value of the mean over all samples."""

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.function(outputs, targets)

    def totals(self, outputs: Any, targets: Tensor) -> dict[str, Tensor]:
        return {}

    def finish(self, means: dict[str, float]) -> dict[str, float]:
        return means | {"gap": means["loss"] - self.minimum}
