"""Clients that teach the model a trigger, and the test set that measures their success."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from fedsim.core import user_code
from fedsim.core.errors import InputError, blame_input, suggest
from fedsim.core.named_sets import BACKDOOR
from fedsim.core.randomness import Integers, uniform
from fedsim.data.samples import SampleStore, changed_rows
from fedsim.data.spec import DataSpec
from fedsim.federation.stages.adversary.byzantine import Byzantine
from fedsim.training.local_training import LocalTraining

_REMEDY = "Let it take a batch of inputs, and return them in the same shape and type."


class Backdoor(Byzantine):
    """Clients that put a trigger on some of their samples, and label those as the target class.

    The metric `backdoor_accuracy` is their success rate: the share of the other classes' test
    samples that the model takes for the target class once they have the trigger.

    Gu, Dolan-Gavitt and Garg, "BadNets", arXiv 1708.06733. Bagdasaryan et al., "How To Backdoor
    Federated Learning", AISTATS 2020.
    """

    target: str | None = None
    """The target class, by its name. Left out: the first."""
    fraction: float = Field(0.5, gt=0, le=1)
    """The chance that one of their samples is poisoned."""
    size: PositiveInt = 3
    """The side of the usual trigger, a white square in an image's bottom right corner."""
    trigger: str | None = None
    """In place of that, a "file.py:function" from a batch of scaled inputs to triggered ones."""
    scale: PositiveFloat = 1.0
    """The factor on their step. At about the cohort's size, it replaces the server's model."""

    def unused_options(self) -> dict[str, str]:
        """Without any client, the success rate is that of an honest model."""
        unused = {
            k: why for k, why in super().unused_options().items() if k in ("fraction", "scale")
        }
        return unused | ({"size": "adversary.trigger takes its place"} if self.trigger else {})

    def poisoned(
        self, samples: SampleStore, is_theirs: NDArray[np.bool_], spec: DataSpec, seed: int
    ) -> SampleStore:
        chosen = is_theirs & (uniform(seed, "backdoor", np.arange(len(samples))) < self.fraction)
        return self._triggered(samples, chosen, spec)

    def test_sets(self, test: SampleStore | None, spec: DataSpec) -> dict[str, SampleStore]:
        label = self._label(spec)
        others = np.flatnonzero([] if test is None else test.labels.numpy() != label)
        if test is None or not len(others):
            raise InputError(
                "adversary.kind: a backdoor's success is measured on test samples of the other "
                "classes, and the server has none. Set data.test_fraction above 0."
            )
        return {BACKDOOR: self._triggered(test[others], np.ones(len(others), np.bool_), spec)}

    def step(self, honest: Tensor, training: LocalTraining) -> Tensor:
        return self.scale * honest

    def _triggered(
        self, samples: SampleStore, chosen: NDArray[np.bool_], spec: DataSpec
    ) -> SampleStore:
        label, trigger = self._label(spec), self._trigger(spec)

        def change(inputs: Tensor, rows: Integers) -> Tensor:
            return changed_rows(inputs, trigger, chosen[rows]) if chosen[rows].any() else inputs

        triggered = samples.with_inputs(change)
        return triggered.relabelled(partial(torch.full_like, fill_value=label), chosen)

    def _label(self, spec: DataSpec) -> int:
        if not spec.classes or spec.positions or spec.kind == "structured":
            raise InputError(
                "adversary.kind: a backdoor needs samples with one input tensor and one class "
                'each. Use "sign-flip".'
            )
        if self.target is not None and self.target not in spec.classes:
            hint = suggest(self.target, spec.classes)
            raise InputError(f"adversary.target: there is no class '{self.target}'. {hint}")
        return 0 if self.target is None else spec.classes.index(self.target)

    def _trigger(self, spec: DataSpec) -> Callable[[Tensor], Tensor]:
        if self.trigger is None and spec.kind == "image":
            return partial(_with_square, size=self.size, spec=spec)
        if self.trigger is None or not user_code.is_reference(self.trigger):
            raise InputError(
                'adversary.trigger: name a "file.py:function", which only images can do without. '
                + _REMEDY
            )
        return partial(_with_own, user_code.load(self.trigger, "adversary.trigger"))


def _with_square(images: Tensor, size: int, spec: DataSpec) -> Tensor:
    corner = images[:, :, -size:, -size:]
    corner.copy_(spec.from_pixels(torch.ones_like(corner)))
    return images


def _with_own(trigger: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    with blame_input("adversary.trigger: the function failed", _REMEDY):
        triggered = trigger(inputs)
        if (triggered.shape, triggered.dtype) != (inputs.shape, inputs.dtype):
            raise ValueError(f"it returned {triggered.dtype} of the shape {list(triggered.shape)}")
    return triggered
