"""What a device is told before it trains."""

import zlib
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from flwr.app import ConfigRecord, RecordDict
from pydantic import BaseModel, Field, NonNegativeInt
from torch import Tensor, nn

from fedsim.core import user_code
from fedsim.core.errors import InputError
from fedsim.core.randomness import Integers
from fedsim.core.tensor_groups import flatten, group
from fedsim.federation.messages import from_record, to_record
from fedsim.federation.node.setup import NodeSetup
from fedsim.federation.stages.base import StageTerms
from fedsim.federation.stages.recording.settings import RecordSettings
from fedsim.runtimes.superlink.apps import App, Blueprint
from fedsim.training.layout import Buffers
from fedsim.training.noise import FRESH_NOISE, SecretNoise, SeededNoise
from fedsim.training.settings import ClientSettings

RECORD = "enrolment"


def versions() -> str:
    flower = ".".join(version("flwr").split(".")[:2])
    return f"fedsim {version('fedsim-lab')} with Flower {flower}"


def frozen_checksum(module: nn.Module) -> int:
    value = 0
    for parameter in module.parameters():
        if not parameter.requires_grad:
            value = zlib.crc32(parameter.detach().cpu().contiguous().numpy().data, value)
    return value


class RunTerms(BaseModel):
    """What the server may choose, within the terms of device.toml."""

    run: str = Field(pattern=r"^[0-9a-f]{32}$")
    seed: int = Field(ge=0, lt=2**63)
    rounds: NonNegativeInt
    client: ClientSettings
    compression: dict[str, Any] | None
    record: RecordSettings | None
    secure_aggregation: bool
    stages: dict[str, StageTerms]
    """Without their tensors."""
    frozen: int
    population: NonNegativeInt
    simulated: dict[str, Any]
    """Sections that only a simulated device follows."""
    simulated_noise: SeededNoise | SecretNoise = FRESH_NOISE
    """Only a simulated device draws from it."""


@dataclass(frozen=True)
class Enrolment:
    app: App
    terms: RunTerms
    start: Tensor
    buffers: Buffers
    stage_tensors: dict[str, Tensor]
    """As "STAGE/NAME"."""
    clients: Integers
    size: int | None = None
    """A real device's number of samples, as the run's roster has it."""

    @property
    def stage_terms(self) -> dict[str, StageTerms]:
        stated = self.terms.stages.items()
        return {name: terms | group(self.stage_tensors, name) for name, terms in stated}

    @classmethod
    def of(
        cls, blueprint: Blueprint, setup: NodeSetup, run: str, approved: App | None = None
    ) -> "Enrolment":
        plain: dict[str, StageTerms] = {name: {} for name in setup.terms}
        tensors: dict[str, Tensor] = {}
        for name, own in setup.terms.items():
            for key, value in own.items():
                if isinstance(value, Tensor):
                    tensors[f"{name}/{key}"] = value
                else:
                    plain[name][key] = value
        runtime = {
            key: blueprint.document["runtime"][key]
            for key in ("device", "backend", "state_megabytes")
        }
        simulated = {"adversary": blueprint.document["adversary"], "runtime": runtime}
        terms = RunTerms(
            run=run,
            seed=setup.seed,
            rounds=blueprint.document["rounds"],
            client=setup.settings,
            compression=blueprint.document.get("compression"),
            record=blueprint.document.get("record"),
            stages=plain,
            frozen=frozen_checksum(setup.model.module),
            population=len(setup.data.clients),
            simulated=simulated,
            secure_aggregation=blueprint.document["server"]["secure_aggregation"],
            simulated_noise=setup.noise,
        )
        start, buffers = setup.model.read()
        app = App.of(blueprint, setup, approved)
        return cls(app, terms, start, buffers, tensors, np.empty(0, np.int64))

    def reading_the_data(self, document: dict[str, Any]) -> "Enrolment":
        """For simulated devices on this machine, whose samples no share file can hold."""
        if user_code.is_live(document["data"]["name"]):
            raise InputError(
                "data.name: a Dataset from Python that is not read once and for all cannot be sent "
                'to other processes. Name it as "file.py:function", or set data.in_memory = true.'
            )
        sections = {name: document[name] for name in ("seed", "data", "partition")}
        terms = self.terms.model_copy(update={"simulated": self.terms.simulated | sections})
        return replace(self, terms=terms)

    def for_clients(self, clients: Integers, size: int | None = None) -> "Enrolment":
        return replace(self, clients=clients, size=size)

    def attach(self, content: RecordDict) -> RecordDict:
        files = {name: _as_tensor(text) for name, text in self.app.files.items()}
        values: dict[str, Any] = flatten(
            file=files, stage=self.stage_tensors, buffer=self.buffers._asdict()
        )
        values |= {"start": self.start, "clients": self.clients}
        values["size"] = torch.tensor(self.size or 0)
        values["terms"] = _as_tensor(self.terms.model_dump_json().encode())
        content[RECORD] = to_record(values)
        content["versions"] = ConfigRecord({"server": versions()})
        return content

    @classmethod
    def from_content(cls, content: RecordDict) -> "Enrolment":
        values = from_record(content, RECORD)
        return cls(
            App({name: text.numpy().tobytes() for name, text in group(values, "file").items()}),
            RunTerms.model_validate_json(values["terms"].numpy().tobytes()),
            values["start"],
            Buffers(**group(values, "buffer")),
            group(values, "stage"),
            values["clients"].numpy(),
            int(values["size"]) or None,
        )


def _as_tensor(content: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(content, np.uint8).copy())
