"""An app: all the code and settings that decide what a device does with its data.

A device runs only apps whose digest its owner has listed.
"""

import hashlib
import math
import re
import tomllib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import tomli_w

from fedsim.core.errors import InputError
from fedsim.core.options import dotted
from fedsim.data.spec import DataSpec
from fedsim.federation.node.setup import NodeSetup
from fedsim.runtimes.superlink.portable import Files, portable

SECTIONS, SPEC = "app.toml", "data-spec.json"

_NAME = re.compile(r"(\w+/)*\w[\w .-]*\.py|app\.toml|data-spec\.json")
_MOST_BYTES = 16 * 2**20
# Of these, privacy is in the app in a form of its own, and the others need no consent.
_BUILT_IN_STAGES = "adversary", "privacy", "compression", "record", "secure"
# The device puts its own path there, and an owner should see what protects the data.
_ALWAYS_STATED = {"data.path", "privacy.clip_norm", "privacy.noise_at", "privacy.buffers"}
_ALWAYS_STATED |= {"privacy.noise_multiplier"}  # also where it was derived from an epsilon


@dataclass(frozen=True)
class Blueprint:
    """What another process needs, beside a `NodeSetup`'s tensors, to build that node from files."""

    document: dict[str, Any]
    keys_at_default: set[str]
    spec: DataSpec
    holds_out: bool
    """Whether the nodes keep test samples, because the server has none."""


@dataclass(frozen=True)
class App:
    files: Files

    def __post_init__(self) -> None:
        if odd := [name for name in self.files if not _NAME.fullmatch(name)]:
            raise InputError(f"An app cannot hold a file called {odd[0]!r}. Rename it.")
        if sum(map(len, self.files.values())) > _MOST_BYTES:
            raise InputError("An app holds at most 16 MB. Install large code as a package.")

    @classmethod
    def of(cls, blueprint: Blueprint, setup: NodeSetup, approved: "App | None" = None) -> "App":
        """Defaults are left out, so that a new option changes no digest.

        If the app that devices have `approved` says the same in more words, that one is returned.
        """
        document = blueprint.document
        if blueprint.spec.kind == "objective" or "risk_client" in document.get("privacy", {}):
            raise InputError(
                'Analytic objectives and the risk estimate run only on "local" and "ray". Set '
                "runtime.kind to one of those."
            )
        plugins = [name for name in setup.stages if name not in _BUILT_IN_STAGES]
        names = "data", "selection", "model", "strategy", *plugins
        sections = {name: document[name] for name in names}
        if str(sections["data"]["name"]).startswith("python:"):
            augment = sections.pop("data").get("augment")  # the samples come as a share
            sections |= {"data": {"augment": augment}} if augment else {}
        if "privacy" in document:
            noise = setup.terms["privacy"]["noise_multiplier"]
            sections["privacy"] = _privacy(document["privacy"], noise)
        sections, files = portable(sections, code_only=True)
        sections["device"] = {"evaluates": setup.evaluates, "holds_out": blueprint.holds_out}
        shares = (f"{split}_fraction" for split in ("test", "validation"))
        if parts := {
            key: document["partition"][key] for key in shares if document["partition"][key]
        }:
            sections["partition"] = parts
        optional = blueprint.keys_at_default - _ALWAYS_STATED
        brief = {
            name: {key: value for key, value in table.items() if f"{name}.{key}" not in optional}
            for name, table in sections.items()
        }
        spec = blueprint.spec.model_dump_json(indent=1, exclude_defaults=True)
        app = cls(files | {SECTIONS: tomli_w.dumps(brief).encode(), SPEC: spec.encode()})
        return approved if approved and approved._spells_out(app, sections) else app

    def _spells_out(self, brief: "App", full: dict[str, Any]) -> bool:
        """Whether it is `brief` but for stating some of the defaults, which `full` has."""
        if any(
            self.files.get(n) != brief.files.get(n)
            for n in {*self.files, *brief.files} - {SECTIONS, SPEC}
        ):
            return False
        own, stated = (dotted(tomllib.loads(app.files[SECTIONS].decode())) for app in (self, brief))
        specs = [DataSpec.model_validate_json(app.files[SPEC]) for app in (self, brief)]
        return specs[0] == specs[1] and stated.items() <= own.items() <= dotted(full).items()

    @classmethod
    def read(cls, folder: Path) -> "App":
        names = (path.relative_to(folder).as_posix() for path in folder.rglob("*.*"))
        return cls({name: (folder / name).read_bytes() for name in names if _NAME.fullmatch(name)})

    @cached_property
    def digest(self) -> str:
        lines = (f"{hashlib.sha256(c).hexdigest()}  {n}\n" for n, c in sorted(self.files.items()))
        return hashlib.sha256("".join(lines).encode()).hexdigest()


def _privacy(section: dict[str, Any], noise: float) -> dict[str, Any]:
    """With the noise itself in place of a target, rounded up so that all machines agree on it."""
    noise = noise if section["noise_at"] == "client" else 0.0
    if "epsilon" in section:
        noise = math.ceil(noise * 1e9) / 1e9
    kept = {key: section[key] for key in ("clip_norm", "noise_at", "buffers", "unit")}
    return kept | {"noise_multiplier": noise}
