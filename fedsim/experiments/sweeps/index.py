"""sweep.json: what a sweep's folder is meant to hold."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from fedsim.core.errors import InputError, RunError
from fedsim.core.storage.documents import read_versioned, write_json
from fedsim.experiments.run_folder import FINISHED, RunFolder
from fedsim.experiments.scenario.sweep import SweepSettings
from fedsim.experiments.sweeps.cells import Cell

NAME = "sweep.json"


class Entry(Cell, frozen=True):
    folder: str
    error: str | None = None
    refused: bool | None = None
    """True if the error is a mistake in the input, which another try would meet again."""


class Index(BaseModel):
    format: int
    name: str
    settings: SweepSettings
    cells: list[Entry]

    @classmethod
    def read(cls, folder: Path) -> "Index":
        values = read_versioned(folder / NAME)
        remedy = "Run the sweep again, which writes it anew."
        try:
            index = cls.model_validate(values)
        except ValidationError as error:
            raise InputError(f"{folder / NAME} is damaged. {remedy}") from error
        if any(Path(c.folder).name != c.folder or c.folder[:1] in "." for c in index.cells):
            raise InputError(f"{folder / NAME} names a folder outside the sweep. {remedy}")
        return index

    def write(self, folder: Path) -> None:
        write_json(folder / NAME, self.model_dump(exclude_none=True))

    def require_no_failures(self, folder: Path) -> None:
        failed = [c for c in self.cells if RunFolder(folder / c.folder).status() not in FINISHED]
        lines = [f"{len(failed)} of the {len(self.cells)} runs failed."]
        for is_refused, heading in (
            (True, "These were refused, and will be until the cause is fixed:"),
            (False, "Run the sweep again to retry these:"),
        ):
            causes = {c.error: c.folder for c in reversed(failed) if bool(c.refused) == is_refused}
            if causes:
                lines += [heading, *[f"  {name}: {cause}" for cause, name in causes.items()][:5]]
        if failed:
            raise RunError("\n".join(lines))
