"""Running a sweep's cells. Run again, it does only what is missing."""

import logging
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedsim.errors import InputError, RunError
from fedsim.runs.folder import RunFolder
from fedsim.runs.lifecycle import Request, drafted, resume_run, start_run
from fedsim.scenario.scenario import Scenario, check_scenario
from fedsim.sweeps.cells import Cell, cells_of
from fedsim.text_files import read_text

logger = logging.getLogger(__name__)

_MARK = "sweep.json"


@dataclass(frozen=True)
class Finished:
    cell: Cell
    status: str
    metrics: list[dict[str, Any]]
    """The last row also has the model's own figures from the summary."""


@dataclass(frozen=True)
class Sweep:
    source: str
    base: Scenario
    overrides: dict[str, Any]
    cells: list[Cell]
    folder: Path

    @classmethod
    def plan(
        cls, source: str, overrides: dict[str, Any], grid: dict[str, list[Any]], out: Path | None
    ) -> "Sweep":
        """Check every cell's scenario, and that `out` holds no other runs under their names."""
        overrides = overrides | {f"sweep.over.{key}": values for key, values in grid.items()}
        base = _check(source, overrides)
        folder = out or Path("runs") / base.name
        if not (folder / _MARK).exists():
            RunFolder(folder).require_empty()
        sweep = cls(source, base, overrides, cells_of(base.sweep, base.seed), folder)
        for cell in sweep.cells:
            with _naming(cell):
                sweep._refuse_another_run(cell, _check(source, sweep._overrides(cell)))
        return sweep

    def run(self) -> list[Finished]:
        folder = RunFolder(self.folder)
        with folder.locked():
            index = [
                {"folder": c.folder_name, "label": c.label(), "seed": c.seed} for c in self.cells
            ]
            folder.write_json(self.folder / _MARK, {"name": self.base.name, "cells": index})
            finished = []
            for number, cell in enumerate(self.cells, start=1):
                with _naming(cell):
                    finished.append(self._finish(cell))
                logger.warning(
                    "%d/%d  %s: %s", number, len(self.cells), cell.folder_name, finished[-1].status
                )
            return finished

    def _finish(self, cell: Cell) -> Finished:
        folder = RunFolder(self.folder / cell.folder_name)
        try:
            if not folder.manifest.exists():
                start_run(self.source, folder.path, Request(self._overrides(cell), {}, None, True))
            elif folder.status() not in ("completed", "diverged"):
                resume_run(folder.path, Request({}, {}, None, True))
        except RunError as error:
            logger.warning("%s", error)
        rows = folder.read_metrics()
        if rows and folder.summary.exists():
            rows[-1] |= folder.read_json(folder.summary).get("model", {})
        return Finished(cell, folder.status(), rows)

    def _overrides(self, cell: Cell) -> dict[str, Any]:
        own = {k: v for k, v in self.overrides.items() if not k.startswith("sweep.")}
        return {"sweep": None} | own | cell.overrides

    def _refuse_another_run(self, cell: Cell, scenario: Scenario) -> None:
        folder = RunFolder(self.folder / cell.folder_name)
        if not folder.manifest.exists():
            return
        stored = tomllib.loads(read_text(folder.scenario))
        if stored | {"runtime": {}} != scenario.document | {"runtime": {}}:
            raise InputError(
                f"{folder.path} holds a run with other settings, and nothing is overwritten. "
                "Choose another --out."
            )


def _check(source: str, overrides: dict[str, Any]) -> Scenario:
    with drafted(source, Request(overrides, {}, None, True)) as draft:
        return check_scenario(draft, {})


@contextmanager
def _naming(cell: Cell) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{error} (In the run {cell.folder_name}.)") from error
