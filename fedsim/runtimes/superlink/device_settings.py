"""device.toml: where a device connects, and the terms on which its owner lets it take part."""

import re
from datetime import datetime
from pathlib import Path
from typing import Literal

import tomli_w
import torch
from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from fedsim.core.accelerators import DeviceName, chosen_device
from fedsim.core.options import Options

FILE = "device.toml"

_DAY = 24 * 3600
_TIME = r"\s*([01]?\d|2[0-4])(?::([0-5]\d))?\s*"
_HOURS = re.compile(f"{_TIME}[-\N{EN DASH}]{_TIME}")


class DeviceSettings(Options):
    server: str
    """The server's address. This device connects to it, and opens no port."""
    data: Path = Path("data")
    """This device's own data: a file or a folder, relative to this file."""
    require_secure_aggregation: bool = False
    """Whether to refuse runs in which the server would see this device's own update."""
    min_cohort: int = Field(2, ge=2)
    """The fewest updates in a secure sum that has this device's."""
    max_epsilon: PositiveFloat | None = Field(None, examples=[8.0])
    """The privacy budget over all runs on this data. It admits only noise on the client."""
    delta: float = Field(1e-5, gt=0, lt=1)
    """The delta that goes with max_epsilon."""
    privacy_unit: Literal["client", "sample"] = "sample"
    """What max_epsilon protects: each "sample", or as one "client" all of this device's data."""
    allow_recording_samples: bool = False
    """Whether a run's [record] may copy this device's samples to the server."""
    refuse_planted_weights: bool = True
    """Whether to refuse a model that looks built to copy this device's samples into its update."""
    device: DeviceName = "auto"
    """Where this device trains: "cpu", "cuda", or "auto" for CUDA where there is one."""
    save_memory: bool = True
    """Whether a large model trains as it is. Compiled, it is faster, and takes 200 MB more."""
    max_threads: PositiveInt | None = Field(None, examples=[2])
    """The most threads that compute at once."""
    max_memory_gb: PositiveFloat | None = Field(None, examples=[2.0])
    """The most memory. The device refuses work that needs more."""
    hours: str | None = Field(None, examples=["22:00-06:00"])
    """When the device takes work, by its own clock."""
    simulated: bool = False
    """Seeded noise, and state that the server may read and replace. Never for real data."""

    @field_validator("hours")
    @classmethod
    def _is_a_span(cls, hours: str) -> str:
        if len(set(_span(hours))) == 1:
            raise ValueError("begins when it ends; leave it out for the whole day")
        return hours

    def device_here(self) -> torch.device:
        return chosen_device(self.device, f"device in {FILE}")

    def seconds_left(self, now: datetime) -> float:
        """Until the hours end; or if they have, the negative of those until they begin."""
        if self.hours is None:
            return _DAY
        begin, end = _span(self.hours)
        since_begin = (3600 * now.hour + 60 * now.minute + now.second - begin) % _DAY
        length = (end - begin) % _DAY
        return length - since_begin if since_begin < length else since_begin - _DAY

    def to_toml(self) -> str:
        """With a comment on each key. One without a value is shown as an example."""
        lines = []
        for key, value in self.model_dump(mode="json").items():
            about = type(self).model_fields[key]
            if key == "simulated" and not value:
                continue
            lines.append(f"# {about.description}\n")
            if value is None and about.examples:
                lines.append("# " + tomli_w.dumps({key: about.examples[0]}))
            else:
                lines.append(tomli_w.dumps({key: value}))
        return "".join(lines)


def _span(hours: str) -> tuple[int, int]:
    """Its begin and its end, in seconds since midnight."""
    if not (found := _HOURS.fullmatch(hours)):
        raise ValueError('should be two times of day, such as "22:00-06:00"')
    hour, minute, last_hour, last_minute = (int(part or 0) for part in found.groups())
    return (3600 * hour + 60 * minute) % _DAY, (3600 * last_hour + 60 * last_minute) % _DAY
