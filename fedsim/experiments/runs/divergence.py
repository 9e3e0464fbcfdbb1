"""Telling that a run diverged although its numbers stayed finite, and finding out why it did."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim.core.errors import RunError
from fedsim.core.randomness import seeded
from fedsim.data.samples import SampleStore
from fedsim.experiments.run_folder import EXPLOSION, LOSSES
from fedsim.experiments.runs.experiment import Experiment
from fedsim.federation.node.node import Node
from fedsim.federation.server.state import ServerState
from fedsim.training.layout import Buffers
from fedsim.training.local_training import LocalTraining
from fedsim.training.objective import Terms

# An objective's start may be its very minimum, from which noise alone raises the loss.
_SCALE_OF_A_PERFECT_START = 1e3
_MOST_SAMPLES = 1000
_TRIAL_CLIENTS, _MOST_TRIAL_STEPS = 3, 200
_LOWER_THE_RATE = "Lower client.lr, or set client.clip_norm."


class DivergedError(RunError):
    """Training produced numbers that are not finite, or a loss that has exploded."""


def require_bounded_loss(
    experiment: Experiment, state: ServerState, rows: list[dict[str, Any]]
) -> None:
    """The initial model is evaluated only for this, and only if the last loss is large."""
    evaluated = [(name, row[name]) for row in rows for name in LOSSES if name in row]
    if not evaluated or not rows[-1]["round"]:
        return
    name = next(name for name in LOSSES if name in dict(evaluated))
    losses = [value for each, value in evaluated if each == name]
    if losses[-1] <= EXPLOSION:
        return
    samples = experiment.coordinator.evaluator.held_out.get(name.removesuffix("_loss"))
    if samples is None and not experiment.plan.on_devices:
        samples = experiment.setup.data.samples
    initial = experiment.initial
    first = (
        losses[0] if samples is None else _loss(experiment, initial.model, initial.buffers, samples)
    )
    limit = EXPLOSION * (abs(first) or _SCALE_OF_A_PERFECT_START)
    if losses[-1] <= limit:
        return
    # A variance of zero among the running statistics gives a huge loss too, from sound weights.
    if samples is not None and len(state.buffers.floats):
        of_weights = _loss(experiment, state.model, initial.buffers, samples)
        if of_weights <= limit:
            return
    raise DivergedError(
        f"The run diverged: its {name.replace('_', ' ')} rose from about {first:.3g} to "
        f"{losses[-1]:.3g}. {advice(experiment, state.round)}"
    )


def advice(experiment: Experiment, rounds: int) -> str:
    """The cause and the remedy. Of the suspects, the learning rate is tried on its own."""
    scenario, document = experiment.scenario, experiment.scenario.document
    suspects = []
    if document["adversary"]["kind"] != "none":
        suspects.append("the Byzantine clients: choose a robust strategy, or fewer of them")
    if scenario.privacy is not None and scenario.privacy.adds_noise:
        suspects.append("the privacy noise: lower privacy.clip_norm or the noise")
    if scenario.compression is not None:
        suspects.append("the compression: send more of each update")
    if document["strategy"]["name"] not in ("fedavg", "centralized", "local-only"):
        changed = scenario.strategy.model_dump(mode="json", exclude_defaults=True)
        keys = ", ".join(f"strategy.{option}" for option in changed)
        remedy = f"leave out {keys}" if changed else "change its options, or choose another"
        suspects.append(f"the strategy {document['strategy']['name']}: {remedy}")
    if not suspects:
        return _LOWER_THE_RATE
    if experiment.plan.on_devices:  # whose samples the server cannot try the rate on
        return f"The cause is the learning rate: lower client.lr. Or it is {_either(suspects)}."
    if _diverges_alone(experiment, rounds):
        return f"Local training diverges on its own too. {_LOWER_THE_RATE}"
    return f"Local training alone is stable at this rate, so the cause is {_either(suspects)}."


def _either(suspects: list[str]) -> str:
    return ". Or it is ".join(suspects)


def _diverges_alone(experiment: Experiment, rounds: int) -> bool:
    """Whether the largest clients' losses explode in plain training, of up to the run's length."""
    setup, initial = experiment.setup, experiment.initial
    largest = np.sort(np.argsort(-setup.data.sizes, kind="stable")[:_TRIAL_CLIENTS])
    data = setup.data.share(largest[setup.data.sizes[largest] > 0])
    alone = replace(setup, data=data, stages={}, backend="loop")
    steps = setup.settings.steps_of(data.sizes)
    epochs = setup.settings.epochs_of(data.sizes) * np.minimum(rounds, _MOST_TRIAL_STEPS / steps)
    with seeded(0, "rehearsal"):
        trainer = Node(alone, torch.device("cpu")).trainer
        training = LocalTraining(
            trainer, data.clients, epochs, initial.buffers, round=1, lr=setup.settings.lr
        )
        before = training.scores(initial.model, None, data)["loss"]
        trained = training.descend(initial.model, Terms(), None)
        after = training.scores(trained, None, data)["loss"]
    return not bool((after <= before + before.abs()).all())


def _loss(
    experiment: Experiment, parameters: Tensor, buffers: Buffers, samples: SampleStore
) -> float:
    evaluator = experiment.coordinator.evaluator
    model = evaluator.model
    some = samples[np.arange(0, len(samples), 1 + len(samples) // _MOST_SAMPLES)]
    with seeded(experiment.scenario.seed, "inspection", device=model.device):
        scores = model.score(*evaluator.whole_model(parameters, buffers), some.to(model.device))
    return model.task.metrics(scores)["loss"]
