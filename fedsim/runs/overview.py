"""The start-up summary of an experiment."""

import numpy as np

from fedsim.runs.experiment import Experiment


def overview(experiment: Experiment) -> dict[str, str]:
    """The lines of the start-up summary that do not depend on the runtime."""
    scenario, document = experiment.scenario, experiment.scenario.document
    sizes, client, server = (
        experiment.setup.data.sizes,
        scenario.client,
        experiment.coordinator.settings,
    )
    layout = experiment.assembled.model.layout
    cohort = "listed cohorts" if server.cohorts else f"{server.clients_per_round or 'all'} a round"
    unusual = scenario.strategy.model_dump(mode="json", exclude_defaults=True)
    options = ", ".join(f"{option} {value}" for option, value in unusual.items())
    return {
        "data": f"{document['data']['name']}: {_data_in_words(experiment)}",
        "clients": f"{len(sizes):,}, {document['partition']['kind']}, with {sizes.min():,} to "
        f"{sizes.max():,} samples (median {np.median(sizes):,.0f}); {cohort}",
        "model": f"{document['model']['name']}: {layout.parameters.size:,} trainable "
        f"parameters, {str(layout.dtype).removeprefix('torch.')}",
        "local work": f"{client.optimizer}, rate {client.lr:g}, batch {client.batch_size}, "
        + ("epochs by effort" if experiment.coordinator.efforts else f"epochs {client.epochs:g}"),
        "strategy": document["strategy"]["name"] + (f": {options}" if options else ""),
        **experiment.notes,
    }


def _data_in_words(experiment: Experiment) -> str:
    spec = experiment.spec
    if spec.kind == "objective":
        return f"an analytic objective, dimension {spec.outputs}"
    splits = {
        "training": experiment.setup.data.samples,
        **experiment.coordinator.evaluator.held_out,
    }
    counts = ", ".join(f"{len(samples):,} {name}" for name, samples in splits.items())
    task = f"{len(spec.classes)} classes" if spec.classes else "regression"
    task = task if spec.outputs else "no targets"
    if spec.vocabulary:
        return (
            f"{counts}; {spec.input_shape[0]} tokens of {len(spec.vocabulary) - 1:,} words, {task}"
        )
    return f"{counts}; inputs {'x'.join(map(str, spec.input_shape))}, {task}"
