"""The run folder: its files, and who may write to it."""

import json
import math
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import tomli_w
from filelock import FileLock, Timeout

from fedsim.core.errors import InputError, explain
from fedsim.core.limits import nearest_existing
from fedsim.core.storage.atomic import PARTIAL_SUFFIX, write_atomically
from fedsim.core.storage.disk_space import cannot_write
from fedsim.core.storage.documents import read_document
from fedsim.core.storage.formats import FORMAT
from fedsim.core.storage.text_files import read_bytes
from fedsim.data.spec import DataSpec

_LOCK = ".lock"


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
    checkpoint = _File("checkpoint.safetensors")
    previous_checkpoint = _File("checkpoint-previous.safetensors")
    states = _File("states")
    model = _File("model.safetensors")
    loss = _File("loss.safetensors")
    own_models = _File("clients.safetensors")
    summary = _File("summary.json")
    curves = _File("curves.png")
    paths = _File("paths.png")
    fit = _File("fit.png")
    vocabulary = _File("vocabulary.txt")
    ledger = _File("ledger.jsonl")
    updates = _File("updates")
    truth = _File("truth")
    population = _File("population.json")
    tensorboard = _File("tensorboard")
    attacks = _File("attacks")

    @classmethod
    def new(cls, out: Path | None, scenario_name: str) -> "RunFolder":
        """A folder that holds nothing yet. It is not created until it is locked."""
        if out is None:
            stem = f"runs/{scenario_name}-{time.strftime('%Y%m%d-%H%M%S')}"
            names = (Path(stem if n == 1 else f"{stem}-{n}") for n in count(1))
            out = next(path for path in names if not path.exists())
        folder = cls(out)
        folder.require_empty()
        return folder

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        folder = cls(path)
        if not folder.manifest.is_file():
            raise InputError(
                f"{path} is not a run folder: it has no run.json. Name the folder that "
                "`fedsim run` printed."
            )
        folder.read_versioned(folder.manifest)
        return folder

    def require_empty(self) -> None:
        if self.manifest.exists():
            raise InputError(
                f"{self.path} already holds a run, and nothing is overwritten. Choose another "
                "--out, or continue that run with `fedsim resume`."
            )
        if self.path.exists() and not (self.path.is_dir() and self._holds_nothing()):
            raise InputError(
                f"{self.path} exists and is not an empty folder, and nothing is overwritten. "
                "Choose another --out."
            )
        place = nearest_existing(self.path)
        if not (place.is_dir() and os.access(place, os.W_OK | os.X_OK)):
            raise InputError(
                f"{self.path}: {place} is not a writable folder. Choose another --out."
            )

    @property
    def _first_files(self) -> list[Path]:
        return [self.scenario, self.start, self.vocabulary]

    def _holds_nothing(self) -> bool:
        """Or only what a run left that was killed before it had begun."""
        entries, lock = set(self.path.iterdir()), self.path / _LOCK
        leftovers = {lock, *self._first_files, *self.path.glob(f".*{PARTIAL_SUFFIX}")}
        return entries <= (leftovers if lock in entries else set())

    def clear(self) -> None:
        """Take back the first files of a run that could not begin."""
        for path in self._first_files:
            path.unlink(missing_ok=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the folder's only writer. The system releases the lock if the process is killed."""
        lock = FileLock(self.path / _LOCK, timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout as error:
            raise InputError(
                f"Another fedsim is running in {self.path}. Wait for it, or stop it."
            ) from error
        except OSError as error:
            raise InputError(cannot_write(self.path, error)) from error
        try:
            for leftover in self.path.glob(f".*{PARTIAL_SUFFIX}"):
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
            yield
        finally:
            lock.release()

    def update(self, round: int, client: int) -> Path:
        return self.updates / f"round-{round}-client-{client}.safetensors"

    def status(self) -> str:
        return str(self.read_json(self.summary)["status"]) if self.summary.exists() else "running"

    def write_scenario(self, document: dict[str, Any]) -> None:
        write_atomically(self.scenario, tomli_w.dumps(document))

    def write_json(self, path: Path, values: dict[str, Any]) -> None:
        write_atomically(path, json.dumps(_finite(values), indent=2, ensure_ascii=False) + "\n")

    def read_json(self, path: Path) -> dict[str, Any]:
        return read_document(path)

    def read_versioned(self, path: Path) -> dict[str, Any]:
        values = self.read_json(path)
        if (version := values.get("format")) not in range(1, FORMAT + 1):
            raise InputError(
                f"{self.path} has format {version}, and this fedsim reads 1 to {FORMAT}. "
                "Upgrade fedsim."
            )
        return values

    def format(self) -> int:
        return int(self.read_versioned(self.manifest)["format"])

    def read_spec(self) -> DataSpec:
        with self.reading():
            return DataSpec(**self.read_json(self.manifest)["data"])

    def read_scenario(self) -> dict[str, Any]:
        """As plain values: nothing that it names is loaded."""
        return read_document(self.scenario)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Files that parse may still lack what they should hold, or hold something else."""
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise InputError(
                f"{self.path} holds files that are not as fedsim wrote them ({explain(error)}). "
                "Restore them from a copy."
            ) from error

    def append_metrics(self, row: dict[str, Any]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(_finite(row)) + "\n")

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
        return rows

    def rewind_metrics(self, round: int) -> None:
        """Forget the rounds after `round`, which are about to be played again."""
        self._write_metrics([row for row in self.read_metrics() if 0 < row["round"] <= round])

    def amend_metrics(self, values: dict[str, float]) -> None:
        """Add to the last row."""
        rows = self.read_metrics()
        self._write_metrics([*rows[:-1], *(row | values for row in rows[-1:])])

    def _write_metrics(self, rows: list[dict[str, Any]]) -> None:
        write_atomically(self.metrics, "".join(json.dumps(_finite(row)) + "\n" for row in rows))


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity; null stands for them."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
