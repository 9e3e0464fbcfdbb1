"""sweep.json: what a sweep's folder is meant to hold."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from fedsim.core.errors import InputError
from fedsim.core.storage.documents import read_versioned, write_json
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
