"""`model.metrics`: figures such as AUC, which need all of a split's predictions at once."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedsim.core import user_code
from fedsim.core.errors import InputError, blame_input
from fedsim.core.limits import require_memory
from fedsim.core.randomness import seeded
from fedsim.data.samples import SampleStore
from fedsim.data.spec import DataSpec
from fedsim.training.model import Model
from fedsim.training.tasks import Argmax, Decision, Task, Threshold

_Metric = Callable[[Tensor, Tensor], Any]
_REMEDY = "It takes (outputs, targets) of a whole split, and returns a number or a dict of numbers."


@dataclass(frozen=True)
class WholeSetMetrics:
    functions: dict[str, _Metric]
    spec: DataSpec

    @classmethod
    def of(cls, given: str | list[str], task: Task, spec: DataSpec) -> "WholeSetMetrics":
        if isinstance(given, str) and user_code.is_reference(given):
            return cls({given.rpartition(":")[2]: user_code.load(given, "model.metrics")}, spec)
        if (decision := getattr(task, "decision", None)) is None:
            raise InputError(
                'model.metrics: "auc" and "f1" need outputs that are scores of classes. Give a '
                '"file.py:function" instead.'
            )
        names = [given] if isinstance(given, str) else given
        return cls({name: partial(BUILT_IN[name], decision) for name in names}, spec)

    @torch.no_grad()
    def check(self, model: Model, samples: SampleStore) -> None:
        """Try them on the untrained model, so that a mistake shows before the first round."""
        few = samples[:2]
        size = sum(part.nbytes for part in self._joined(model.task, model.predictions(few)))
        what, remedy = "model.metrics: all the held-out predictions", "Hold out fewer samples."
        require_memory(2 * size * len(samples) / len(few), what, remedy)
        with seeded(0, "probe"):
            names = self(model.task, model.predictions(samples)).keys()
            usual = model.task.metrics(*(model.task.score(*b) for b in model.predictions(few)))
        if taken := sorted(names & usual.keys()):
            raise InputError(f"model.metrics: fedsim has a metric '{taken[0]}'. Rename yours.")

    def __call__(self, task: Task, predictions: Iterable[tuple[Any, Tensor]]) -> dict[str, float]:
        outputs, targets = self._joined(task, predictions)
        metrics: dict[str, float] = {}
        with blame_input("model.metrics: the function failed", _REMEDY):
            for name, function in self.functions.items():
                result = function(outputs.clone(), targets.clone())
                named = result if isinstance(result, Mapping) else {name: result}
                metrics |= {str(key): float(value) for key, value in named.items()}
        return metrics

    def _joined(
        self, task: Task, predictions: Iterable[tuple[Any, Tensor]]
    ) -> tuple[Tensor, Tensor]:
        pairs = [[part.cpu() for part in task.scored_pairs(*batch)] for batch in predictions]
        outputs, targets = map(torch.cat, zip(*pairs, strict=True))
        if not task.gives_predictions:
            return outputs, targets
        undo = self.spec.target_scaling.undo
        return undo(outputs.reshape(targets.shape)), undo(targets)


def _columns(decision: Decision, scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With a column for each class or label: how likely it is, its prediction, and the truth."""
    if isinstance(decision, Threshold):
        scores, truth = scores.reshape(len(scores), -1), targets.reshape(len(targets), -1) > 0.5
        return scores, scores > decision.level, truth
    assert isinstance(decision, Argmax)
    scores = decision.sign * scores.double()
    labels = targets.argmax(dim=1) if targets.dim() > 1 else targets - decision.first_label
    classes = torch.arange(scores.shape[1])
    are_probabilities = (scores >= 0).all() and (scores.sum(dim=1) - 1).abs().max() < 1e-4
    likelihoods = scores if are_probabilities else scores.log_softmax(dim=1)
    found = likelihoods, scores.argmax(dim=1)[:, None] == classes, labels[:, None] == classes
    # Of two classes, the second is the positive one.
    return (found[0][:, 1:], found[1][:, 1:], found[2][:, 1:]) if len(classes) == 2 else found


def _auc(decision: Decision, scores: Tensor, targets: Tensor) -> float:
    """The mean of each class's area against the rest, over the classes that have one."""
    from sklearn.metrics import roc_auc_score

    likelihoods, _, truth = _columns(decision, scores, targets)
    mixed = truth.any(dim=0) & ~truth.all(dim=0)
    if not mixed.any() or likelihoods.isnan().any():
        return float("nan")
    return float(roc_auc_score(truth[:, mixed], likelihoods[:, mixed].nan_to_num()))


def _f1(decision: Decision, scores: Tensor, targets: Tensor) -> float:
    """The mean over the classes that occur or are predicted."""
    _, predicted, truth = _columns(decision, scores, targets)
    hits, either = (predicted & truth).sum(dim=0), predicted.sum(dim=0) + truth.sum(dim=0)
    return float((2 * hits.double() / either).nanmean())


BUILT_IN = {"auc": _auc, "f1": _f1}
