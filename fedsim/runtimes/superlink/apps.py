"""An app: all the code and settings that decide what a device does with its data.

A device runs only apps whose digest its owner has listed.
"""

import hashlib
import math
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import tomli_w

from fedsim.core.errors import InputError
from fedsim.data.spec import DataSpec
from fedsim.federation.node.setup import NodeSetup
from fedsim.federation.stages.privacy.mechanism import Mechanism
from fedsim.runtimes.superlink.portable import Files, portable

SECTIONS, SPEC = "app.toml", "data-spec.json"

_NAME = re.compile(r"(\w+/)*\w[\w .-]*\.py|app\.toml|data-spec\.json")
_MOST_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Blueprint:
    """What another process needs, beside a `NodeSetup`'s tensors, to build that node from files."""

    document: dict[str, Any]
    spec: DataSpec
    evaluates: bool
    """Whether nodes are asked for metrics on their samples."""
    holds_out: bool
    """Whether they keep test samples, because the server has none."""


@dataclass(frozen=True)
class App:
    files: Files

    def __post_init__(self) -> None:
        if odd := [name for name in self.files if not _NAME.fullmatch(name)]:
            raise InputError(f"An app cannot hold a file called {odd[0]!r}. Rename it.")
        if sum(map(len, self.files.values())) > _MOST_BYTES:
            raise InputError("An app holds at most 16 MB. Install large code as a package.")

    @classmethod
    def of(cls, blueprint: Blueprint, setup: NodeSetup) -> "App":
        document = blueprint.document
        if blueprint.spec.kind == "objective" or "risk_client" in document.get("privacy", {}):
            raise InputError(
                'Analytic objectives and the risk estimate run only on "local" and "ray". Set '
                "runtime.kind to one of those."
            )
        sections = {name: document[name] for name in ("data", "selection", "model", "strategy")}
        if str(sections["data"]["name"]).startswith("python:"):
            augment = sections.pop("data").get("augment")  # the samples come as a share
            sections |= {"data": {"augment": augment}} if augment else {}
        for stage in setup.stages:
            if isinstance(stage, Mechanism):
                sections["privacy"] = _privacy(document["privacy"], stage)
        sections, files = portable(sections, code_only=True)
        sections["device"] = {"evaluates": blueprint.evaluates, "holds_out": blueprint.holds_out}
        shares = (f"{split}_fraction" for split in ("test", "validation"))
        if parts := {
            key: document["partition"][key] for key in shares if document["partition"][key]
        }:
            sections["partition"] = parts
        spec = blueprint.spec.model_dump_json(indent=1)
        return cls(files | {SECTIONS: tomli_w.dumps(sections).encode(), SPEC: spec.encode()})

    @classmethod
    def read(cls, folder: Path) -> "App":
        names = (path.relative_to(folder).as_posix() for path in folder.rglob("*.*"))
        return cls({name: (folder / name).read_bytes() for name in names if _NAME.fullmatch(name)})

    @cached_property
    def digest(self) -> str:
        lines = (f"{hashlib.sha256(c).hexdigest()}  {n}\n" for n, c in sorted(self.files.items()))
        return hashlib.sha256("".join(lines).encode()).hexdigest()


def _privacy(section: dict[str, Any], mechanism: Mechanism) -> dict[str, Any]:
    """With the noise itself in place of a target, rounded up so that all machines agree on it."""
    noise = mechanism.noise_multiplier if mechanism.on_client else 0.0
    if "epsilon" in section:
        noise = math.ceil(noise * 1e9) / 1e9
    kept = {key: section[key] for key in ("clip_norm", "noise_at", "buffers")}
    kept |= {"unit": "sample"} if mechanism.for_samples else {}  # released digests have no unit
    return kept | {"noise_multiplier": noise}
