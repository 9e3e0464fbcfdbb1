"""The start-up summary of an experiment."""

import numpy as np

from fedsim.data.lazy.store import LazySamples
from fedsim.experiments.runs.experiment import Experiment
from fedsim.federation.schedulers.efforts import EffortRule


def overview(experiment: Experiment) -> dict[str, str]:
    """The lines of the start-up summary that do not depend on the runtime."""
    scenario, document = experiment.scenario, experiment.scenario.document
    sizes, client, server = (
        experiment.plan.federation.sizes.numpy(),
        scenario.client,
        experiment.plan.server,
    )
    layout = experiment.assembled.model.layout
    cohort = "listed cohorts" if server.cohorts else f"{server.clients_per_round or 'all'} a round"
    cohort = (
        cohort.replace("a round", "at once")
        if experiment.plan.requirements.is_asynchronous
        else cohort
    )
    kind = document["partition"]["kind"] if not experiment.plan.on_devices else "on devices"
    unusual = scenario.strategy.model_dump(mode="json", exclude_defaults=True)
    options = ", ".join(f"{option} {value}" for option, value in unusual.items())
    by_effort = any(isinstance(section, EffortRule) for section in scenario.plugins.values())
    length = f"steps {client.steps:,}" if client.steps else f"epochs {client.epochs:g}"
    return {
        "data": f"{document['data']['name']}: {_data_in_words(experiment)}",
        "clients": f"{len(sizes):,}, {kind}, with {sizes.min():,} to "
        f"{sizes.max():,} samples (median {np.median(sizes):,.0f}); {cohort}",
        "model": f"{document['model']['name']}: {layout.parameters.size:,} trainable "
        f"parameters, {str(layout.dtype).removeprefix('torch.')}",
        "local work": f"{client.optimizer}, lr {client.lr:g}, batch {client.batch_size}, "
        + ("epochs by effort" if by_effort else length)
        + f", {'Nesterov ' * client.nesterov}momentum {client.momentum:g}" * bool(client.momentum)
        + f", warm-up for {client.warmup_rounds:,} rounds" * bool(client.warmup_rounds)
        + f", schedule {_schedule(client.lr_schedule)}" * (client.lr_schedule != "constant")
        + f", weight decay {client.weight_decay:g}" * bool(client.weight_decay)
        + f", autocast to {client.autocast}" * bool(client.autocast),
        "strategy": document["strategy"]["name"] + (f": {options}" if options else ""),
        **experiment.notes,
    }


def _schedule(schedule: str | tuple[float, ...]) -> str:
    return schedule if isinstance(schedule, str) else "of your own"


def _data_in_words(experiment: Experiment) -> str:
    spec = experiment.spec
    if spec.kind == "objective":
        return f"an analytic objective, dimension {spec.outputs}"
    splits = {"training": experiment.plan.federation.total_samples}
    splits |= {name: len(held) for name, held in experiment.coordinator.evaluator.held_out.items()}
    if (own := experiment.plan.server_samples) is not None:
        splits["for the server"] = len(own.samples)
    parts = experiment.setup.data.held_out | experiment.coordinator.evaluator.pooled_parts
    splits |= {f"in the clients' {name} parts": len(part.samples) for name, part in parts.items()}
    counts = ", ".join(f"{count:,} {name}" for name, count in splits.items())
    task = f"{len(spec.classes)} classes" if spec.classes else "regression"
    task = task if spec.outputs else "no targets"
    task += " for each position" * bool(spec.positions and spec.target_shape)
    task = f"any of {spec.outputs} labels" if spec.multi_label else task
    task = "language modelling" if spec.next_token else task
    if isinstance(store := experiment.setup.data.samples, LazySamples):
        task += "; loaded batch by batch" + ", with random transforms" * store.reader.is_random
    if spec.kind == "structured":
        names = [form.name for form in spec.inputs if form.name]
        form = ", ".join(names) or ("in a tuple" if spec.inputs[1:] else "that differ in shape")
        return f"{counts}; inputs {form}; {task}"
    if spec.vocabulary:
        return (
            f"{counts}; {spec.input_shape[0]} tokens of {len(spec.vocabulary) - 1:,} words, {task}"
        )
    return f"{counts}; inputs {'x'.join(map(str, spec.input_shape))}, {task}"
