"""Noticing a run that diverged although its numbers stayed finite, as they do under clipping."""

import logging
from typing import Any

import numpy as np

from fedsim.core.randomness import seeded
from fedsim.experiments.runs.experiment import Experiment

logger = logging.getLogger(__name__)

_FACTOR = 100
_MOST_SAMPLES = 1000


def mention_divergence(experiment: Experiment, summary: dict[str, Any]) -> None:
    """The initial model is evaluated only for this, and only if the last loss is large."""
    evaluator, initial = experiment.coordinator.evaluator, experiment.initial
    split = next(iter(evaluator.held_out), "train")
    last = summary.get(f"{split}_loss") or 0
    if (
        last <= _FACTOR
        or not evaluator.has_global_model
        or (split == "train" and experiment.remote is not None)
    ):
        return
    model, samples = evaluator.model, evaluator.held_out.get(split, experiment.setup.data.samples)
    samples = samples[np.arange(0, len(samples), 1 + len(samples) // _MOST_SAMPLES)]
    with seeded(experiment.scenario.seed, "inspection", device=model.device):
        whole = evaluator.whole_model(initial.model, initial.buffers)
        scores = model.score(*whole, samples.to(model.device))
    first = evaluator.pool([{split: scores}])[f"{split}_loss"]
    if last > _FACTOR * abs(first):
        logger.warning(
            "The run seems to have diverged: its %s loss rose from about %.3g to %.3g. Lower "
            "client.lr%s.",
            *(split, first, last, ", or the noise" * (experiment.scenario.privacy is not None)),
        )
