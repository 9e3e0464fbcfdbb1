"""A run's result, and the files that hold it."""

import platform
from collections.abc import Collection
from dataclasses import dataclass, field
from html import escape
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.core.randomness import seeded
from fedsim.core.storage.tensor_files import save_tensors
from fedsim.data.samples import Samples, SampleStore
from fedsim.experiments.pictures.curves import draw_curves
from fedsim.experiments.pictures.fits import can_draw_fit, draw_fit
from fedsim.experiments.pictures.paths import draw_paths
from fedsim.experiments.run_folder import RunFolder
from fedsim.experiments.runs.client_models import write_client_models
from fedsim.experiments.runs.device_summary import summarise_devices
from fedsim.experiments.runs.display import headline_metrics
from fedsim.experiments.runs.experiment import Experiment
from fedsim.experiments.runs.population import survey, tails
from fedsim.federation.messages import SUMMED
from fedsim.federation.server.nodes import Nodes
from fedsim.federation.server.state import ServerState
from fedsim.models.adaptation import has_adapters, merged
from fedsim.models.source import ModelSource, Trained
from fedsim.training.layout import Buffers
from fedsim.training.model import Model
from fedsim.training.module_with_loss import LOSS_PREFIX

_SCORED = ("test_", "validation_", "train_", "own_", "personal_")
_OPTIONAL = ("payment", "simulated_seconds")
_INSPECTED_SAMPLES = 2000


@dataclass(frozen=True)
class Result:
    """What a run gave."""

    folder: Path
    """The run folder."""
    summary: dict[str, Any]
    """The content of summary.json."""
    metrics: list[dict[str, Any]] = field(repr=False)
    """The rows of metrics.jsonl."""
    model: nn.Module = field(repr=False)
    """The trained module, on the CPU and in evaluation mode."""

    def _repr_html_(self) -> str:
        lines = {name: self.summary[name] for name in ("status", "rounds")}
        lines |= headline_metrics(self.summary) | {"run folder": self.folder}
        rows = (f"<tr><th>{escape(k)}</th><td>{escape(str(v))}</td></tr>" for k, v in lines.items())
        return f"<table>{''.join(rows)}</table>"


def summarise_run(
    status: str,
    rounds: int,
    rows: list[dict[str, Any]],
    kept_round: int | None = None,
    test_sets: Collection[str] = (),
) -> dict[str, Any]:
    """`rounds` is how many the model has had; a diverged round's row counts only as work.

    With `kept_round`, the scores are that round's.
    """
    finished = [row for row in rows if row["round"] <= rounds]
    scored = (*_SCORED, *(f"{name}_" for name in test_sets))
    evaluated = (*scored, "risk_", "secret_noise")
    latest = {k: v for row in finished for k, v in row.items() if k.startswith(evaluated)}
    for row in (row for row in finished if row["round"] == kept_round):
        latest |= {name: value for name, value in row.items() if name.startswith(scored)}
    # The rows of a run with secret cohorts have none of these.
    totals = (*SUMMED, "seconds") if not rows or "seconds" in rows[0] else ()
    return {
        "status": status,
        "rounds": rounds,
        **latest,
        **{name: sum(row.get(name, 0) for row in rows) for name in totals},
        **{name: sum(row[name] for row in rows) for name in _OPTIONAL if rows and name in rows[0]},
        "void_rounds": sum("void" in row for row in rows),
        "rejected_updates": sum(len(row.get("rejected", ())) for row in rows),
        "versions": {
            "fedsim": version("fedsim-lab"),
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            **{package: version(package) for package in ("flwr", "numpy")},
        },
    }


def write_results(
    status: str,
    experiment: Experiment,
    state: ServerState,
    nodes: Nodes | None,
    folder: RunFolder,
    curves: bool,
) -> Result:
    """Write the model, the pictures and, last, the summary."""
    scenario, assembled = experiment.scenario, experiment.assembled
    coordinator, evaluator = experiment.coordinator, experiment.coordinator.evaluator
    kept = coordinator.to_save(state)
    trained = model_of(experiment, kept, nodes)
    module = trained.module
    write_client_models(experiment, state, nodes, folder)
    save_tensors(folder.model, assembled.state_dict(module))
    if has_adapters(module):
        scenario.model.save_adapter(module, folder.adapter)
    if loss := trained.loss_state():
        save_tensors(folder.loss, {name.removeprefix(LOSS_PREFIX): v for name, v in loss.items()})
    rows, title = folder.read_metrics(), f"{scenario.name}: {scenario.label}"
    if scenario.rounds and curves:
        draw_curves(rows, title, folder.curves, evaluator.test_sets)
    if experiment.spec.kind == "objective" and len(state.model) == 2:
        draw_paths(rows, evaluator.surface, title, folder.paths)
    summary = summarise_run(status, state.round, rows, kept.round, evaluator.test_sets)
    summary |= coordinator.best_round.summary(state) if coordinator.best_round else {}
    if experiment.plan.on_devices:
        summary |= summarise_devices(folder.read_json(folder.manifest)["devices"], rows)
    for half in experiment.coordinator.halves:
        summary |= half.summary()
    if population := survey(
        experiment, kept, nodes, summary.get("gradient_evaluations", 0), status
    ):
        folder.write_json(folder.population, population)
        summary |= tails(population)
    has_samples = _may_show_clients_samples(experiment) or "test" in evaluator.held_out
    if (
        status == "completed"
        and has_samples
        and experiment.plan.has_global_model
        and (figures := _inspect(experiment, module, title, folder))
    ):
        summary["model"] = figures
    folder.write_json(folder.summary, summary)
    return Result(folder.path, summary, rows, module)


def model_of(experiment: Experiment, state: ServerState, nodes: Nodes | None) -> Model:
    """A copy, on the CPU and in evaluation mode."""
    shared = _model_to_save(experiment, state, nodes)
    return experiment.assembled.model_at(*experiment.plan.sharing.whole_model(*shared))


def _model_to_save(
    experiment: Experiment, state: ServerState, nodes: Nodes | None
) -> tuple[Tensor, Buffers]:
    """Where the server has no trained model, that of the simulated client with the most samples."""
    plan = experiment.plan
    if plan.requirements.sends_buffers or plan.on_devices or nodes is None:
        return state.model, state.buffers
    largest = plan.federation.sizes.argmax(dim=0, keepdim=True).numpy()
    return experiment.coordinator.client_models.whole(state, nodes, largest)[0]


def _may_show_clients_samples(experiment: Experiment) -> bool:
    privacy = experiment.scenario.privacy
    return not experiment.plan.on_devices and not (privacy and privacy.adds_noise)


def _inspect(
    experiment: Experiment, module: nn.Module, title: str, folder: RunFolder
) -> dict[str, Any]:
    source, spec = experiment.scenario.model, experiment.spec
    if not spec.is_plain or not (can_draw_fit(spec) or type(source).inspect != ModelSource.inspect):
        return {}
    own = experiment.setup.data.samples
    test = _some_in_memory(experiment.coordinator.evaluator.held_out.get("test", own))
    train = _some_in_memory(own) if _may_show_clients_samples(experiment) else test
    trained = Trained(merged(module), experiment.assembled.model.task, spec, train, test, title)
    with torch.no_grad(), seeded(experiment.scenario.seed, "inspection"):
        if can_draw_fit(experiment.spec) and trained.task.gives_predictions:
            draw_fit(
                lambda inputs: trained.task.scores(module(inputs)),
                train,
                test,
                experiment.spec,
                title,
                folder.fit,
            )
        return experiment.scenario.model.inspect(trained, folder.path)


def _some_in_memory(store: SampleStore) -> Samples:
    stride = 1 if isinstance(store, Samples) else 1 + len(store) // _INSPECTED_SAMPLES
    return store[::stride].in_memory().to(torch.device("cpu"))
