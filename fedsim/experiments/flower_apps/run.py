"""Running the folder of a Flower app into a run folder."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fedsim.core.errors import InputError, RunError, explain
from fedsim.core.randomness import seeded
from fedsim.core.storage.formats import FORMAT
from fedsim.core.storage.tensor_files import save_tensors
from fedsim.experiments.flower_apps.hosting import hosted
from fedsim.experiments.flower_apps.project import Project
from fedsim.experiments.flower_apps.recorder import Recorder
from fedsim.experiments.flower_apps.strategy_hooks import listening
from fedsim.experiments.flower_apps.updates import UpdateKeeper, tensors_of
from fedsim.experiments.pictures.curves import draw_curves
from fedsim.experiments.run_folder import RunFolder
from fedsim.experiments.runs.display import Display
from fedsim.experiments.runs.request import Request
from fedsim.experiments.runs.result import Result, summarise_run
from fedsim.experiments.runs.trust import remember
from fedsim.experiments.scenario.draft import Draft
from fedsim.federation.flower.simulated_grid import FIRST_NODE_ID

logger = logging.getLogger(__name__)

_NOT_MEASURED = ("local_epochs", "local_steps", "gradient_evaluations", "criterion_evaluations")


def run_app(draft: Draft, out: Path | None, request: Request) -> Result:
    if request.live or request.stop_after or request.callback:
        raise InputError(
            "A Flower app has its own model, data and loop, so it takes no objects and no "
            "callback, and cannot stop to be resumed. Leave those options out."
        )
    project = Project.of(draft)
    folder = RunFolder.new(out, project.folder.name)
    with (
        seeded(project.seed, "flower app"),
        _flowers_log(request.quiet),
        project.imported() as (server_app, client_app),
        hosted(client_app, project.nodes, project.config, project.runtime) as (grid, context),
        folder.locked(),
    ):
        folder.require_empty()  # again, now that no other run can take it
        recorder = Recorder(folder.append_metrics, FIRST_NODE_ID)
        if project.record is not None:
            recorder.keeper = UpdateKeeper(project.record, folder.path / "updates")
        grid.observer = recorder.observe
        overview = {
            "Flower app": str(project.folder),
            "clients": f"{project.nodes} ({project.origin_of_nodes}; --set partition.clients=N "
            "changes that)",
            "runtime": project.runtime.describe(grid),
        }
        Display.show(overview, request.quiet)
        try:
            with listening(recorder, project.nodes):
                server_app(grid, context)
            recorder.end_loop()
        except InputError:
            raise
        except BaseException as error:
            has_failed = isinstance(error, Exception)
            _write_results(folder, "failed" if has_failed else "stopped", recorder, project)
            if has_failed and not isinstance(error, RunError):
                raise RunError(f"The ServerApp failed: {explain(error)}") from error
            raise
        if any(value.isnan().any() for value in tensors_of(recorder.model).values()):
            _write_results(folder, "diverged", recorder, project)
            raise RunError("The run diverged: its model has NaN. Lower the app's learning rate.")
        return _write_results(folder, "completed", recorder, project)


def _write_results(folder: RunFolder, status: str, recorder: Recorder, project: Project) -> Result:
    folder.write_metrics(recorder.rows())
    rows, tensors, name = folder.read_metrics(), tensors_of(recorder.model), project.folder.name
    summary = summarise_run(status, len(rows), rows)
    summary = {key: value for key, value in summary.items() if key not in _NOT_MEASURED}
    gaps = recorder.gaps()
    if recorder.model is not None and not tensors:
        gaps["model"] = "No model is saved: the app's arrays are not numbers."
    summary |= {"evaluated_by": recorder.evaluated_by(), "not_recorded": gaps}
    for gap in gaps.values() if status == "completed" else ():
        logger.warning("%s", gap)
    remember(project.document, folder.path)
    folder.write_scenario(project.document)
    strategy = recorder.strategy or name
    folder.write_json(
        folder.manifest, {"format": FORMAT, "name": name, "flower_strategy": strategy}
    )
    if tensors:
        save_tensors(folder.model, tensors)
    draw_curves(rows, name, folder.curves)
    folder.write_json(folder.summary, summary)
    return Result(folder.path, summary, rows, _holding(tensors))


def _holding(tensors: dict[str, Tensor]) -> nn.Module:
    """A module that cannot be called, and has these tensors as its `state_dict`."""
    root = nn.Module()
    for name, value in tensors.items():
        *path, last = name.split(".")
        place: Any = root
        for part in path:
            place = place._modules.setdefault(part, nn.Module())
        place._buffers[last] = value
    return root


@contextmanager
def _flowers_log(quiet: bool) -> Iterator[None]:
    """Flower's log is the app's progress."""
    flower = logging.getLogger("flwr")
    level = flower.level
    flower.setLevel(logging.ERROR if quiet else level)
    try:
        yield
    finally:
        flower.setLevel(level)
