"""The run folder and its files."""

import json
import math
import mmap
import os
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tomli_w

from fedsim.core.errors import InputError
from fedsim.core.storage import folders
from fedsim.core.storage.atomic import write_atomically
from fedsim.core.storage.documents import json_safe, read_document, read_versioned, write_json
from fedsim.core.storage.text_files import read_bytes

if TYPE_CHECKING:
    from fedsim.data.spec import DataSpec

FINISHED = ("completed", "diverged")
"""The statuses of a run that resuming would not change."""
EXPLOSION = 1000
"""A run has diverged if its last loss is above this, and so many times its initial loss.

Privacy noise alone can raise it some hundred times, in a run that does just what was asked.
"""
LOSSES = ("test_loss", "validation_loss", "train_loss", "personal_loss")
"""That is judged by the first of these that it has."""
_MOST_INITIAL_CROSS_ENTROPY = 12
NOT_PRIVATE = "not private: the noise came from a seed, so anyone can draw it again and take it off"
"""What `privacy.simulated` in a summary means for the model."""


@dataclass(frozen=True)
class _File:
    name: str

    def __get__(self, folder: "RunFolder", _: type) -> Path:
        return folder.path / self.name


@dataclass(frozen=True)
class RunFolder:
    path: Path

    manifest = _File("run.json")
    scenario = _File("scenario.toml")
    start = _File("start.safetensors")
    metrics = _File("metrics.jsonl")
    amended_row = _File("metrics-amended.json")
    checkpoint = _File("checkpoint.safetensors")
    previous_checkpoint = _File("checkpoint-previous.safetensors")
    states = _File("states")
    model = _File("model.safetensors")
    loss = _File("loss.safetensors")
    adapter = _File("adapter")
    client_models = _File("clients.safetensors")
    summary = _File("summary.json")
    curves = _File("curves.png")
    paths = _File("paths.png")
    fit = _File("fit.png")
    vocabulary = _File("vocabulary.txt")
    ledger = _File("ledger.jsonl")
    noise_key = _File("noise.key")
    updates = _File("updates")
    truth = _File("truth")
    population = _File("population.json")
    tensorboard = _File("tensorboard")
    attacks = _File("attacks")

    read_json = staticmethod(read_document)
    write_json = staticmethod(write_json)

    @classmethod
    def new(cls, out: Path | None, scenario_name: str) -> "RunFolder":
        """A folder that holds nothing yet. It is not created until it is locked."""
        folder = cls(out or folders.dated_folder(scenario_name))
        folder.require_empty()
        return folder

    @classmethod
    def existing(cls, path: Path, may_be_an_apps: bool = False) -> "RunFolder":
        folder = cls(path)
        if not folder.manifest.is_file():
            raise InputError(
                f"{path} is not a run folder: it has no run.json. Name the folder that "
                "`fedsim run` printed, or one of the runs inside a sweep's folder."
            )
        if "flower_strategy" in read_versioned(folder.manifest) and not may_be_an_apps:
            raise InputError(
                f"{path} is the run of a Flower app, whose model and data only the app knows. "
                "`fedsim report` takes it. For anything else, write the app as a scenario."
            )
        return folder

    def require_empty(self) -> None:
        if self.manifest.exists():
            raise InputError(
                f"{self.path} already holds a run, and nothing is overwritten. Choose another "
                "--out, or continue that run with `fedsim resume`."
            )
        folders.require_empty(self.path, leftovers=self._first_files)

    @property
    def _first_files(self) -> list[Path]:
        return [self.scenario, self.start, self.vocabulary]

    def clear(self) -> None:
        """Remove the first files of a run that could not start."""
        for path in self._first_files:
            path.unlink(missing_ok=True)

    def locked(self) -> AbstractContextManager[None]:
        return folders.locked(self.path)

    def reading(self) -> AbstractContextManager[None]:
        return folders.reading(self.path)

    def update(self, round: int, client: int) -> Path:
        return self.updates / f"round-{round}-client-{client}.safetensors"

    def status(self) -> str:
        if not self.summary.exists():
            return "running"
        summary = self.read_json(self.summary)
        if summary["status"] == "completed" and self._exploded_unnoticed(summary):
            return "diverged"
        return str(summary["status"])

    def _exploded_unnoticed(self, summary: dict[str, Any]) -> bool:
        """Formats 1 and 2 called such a run completed. They did not log the initial loss."""
        name = next((name for name in LOSSES if is_number(summary.get(name))), None)
        if (
            name is None
            or summary[name] <= EXPLOSION
            or self.read_json(self.manifest)["format"] > 2
        ):
            return False
        first = next(iter(series(self.read_metrics(), name).values()), summary[name])
        if name.replace("loss", "accuracy") in summary:
            first = min(first, _MOST_INITIAL_CROSS_ENTROPY)
        return bool(summary[name] > EXPLOSION * abs(first))

    def read_summary(self) -> dict[str, Any]:
        return self.read_json(self.summary) if self.summary.exists() else {}

    def write_scenario(self, document: dict[str, Any]) -> None:
        write_atomically(self.scenario, tomli_w.dumps(document))

    def sites(self) -> list[str]:
        """Each client's name, if they have any: its site's or its device's."""
        manifest = self.read_json(self.manifest)
        with self.reading():
            return list(
                map(str, manifest.get("sites") or manifest.get("devices", {}).get("names", []))
            )

    def read_spec(self) -> "DataSpec":
        from fedsim.data.spec import DataSpec  # it loads PyTorch, which reports do without

        with self.reading():
            return DataSpec(**self.read_json(self.manifest)["data"])

    def read_scenario(self) -> dict[str, Any]:
        """As plain values: nothing that it names is loaded."""
        return read_document(self.scenario)

    def append_metrics(self, row: dict[str, Any]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(_line(row))

    def sync_metrics(self) -> None:
        """Call before a checkpoint, so that after a power cut no row up to it is missing."""
        with self.metrics.open("ab") as file:
            os.fsync(file.fileno())

    def read_metrics(self) -> list[dict[str, Any]]:
        """The rows, up to any that a crash cut short."""
        rows = []
        for line in read_bytes(self.metrics).splitlines() if self.metrics.exists() else []:
            try:
                rows.append(json.loads(line))
            except (ValueError, RecursionError):
                break
        with suppress(FileNotFoundError):
            amended = json.loads(self.amended_row.read_bytes())
            return [row for row in rows if row["round"] < amended["round"]] + [amended]
        return rows

    def rewind_metrics(self, round: int) -> None:
        """Forget the rounds after `round`, which are about to be run again."""
        self.write_metrics([row for row in self.read_metrics() if 0 < row["round"] <= round])

    def write_metrics(self, rows: list[dict[str, Any]]) -> None:
        write_atomically(self.metrics, "".join(map(_line, rows)))
        self.amended_row.unlink(missing_ok=True)

    def amend_metrics(self, values: dict[str, Any]) -> None:
        """Add to the last row, and to the tables within it.

        The row is overwritten in place. Meanwhile a copy lies beside it, in case the power fails.
        """

        def merged(old: Any, new: Any) -> Any:
            if not (isinstance(old, dict) and isinstance(new, dict)):
                return new
            return old | {name: merged(old.get(name), value) for name, value in new.items()}

        if not (self.metrics.exists() and self.metrics.stat().st_size):
            return
        with self.metrics.open("r+b") as file:
            with mmap.mmap(file.fileno(), 0) as content:
                start = content.rfind(b"\n", 0, len(content) - 1) + 1
                line = _line(merged(json.loads(content[start:]), values))
            write_atomically(self.amended_row, line)
            file.seek(start)
            file.write(line.encode())
            file.truncate()
            os.fsync(file.fileno())
        self.amended_row.unlink()


def _line(row: dict[str, Any]) -> str:
    return json.dumps(json_safe(row)) + "\n"


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def series(rows: list[dict[str, Any]], metric: str) -> dict[int, float]:
    """A metric by round, from the rows of metrics.jsonl in which it was measured."""
    return {row["round"]: row[metric] for row in rows if is_number(row.get(metric))}
