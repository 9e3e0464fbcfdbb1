"""What a stage may know of the run when it is planned."""

from collections.abc import Mapping
from dataclasses import dataclass

from fedsim.core.noise import NoiseSource
from fedsim.core.options import Options
from fedsim.data.samples import ClientData
from fedsim.data.spec import DataSpec
from fedsim.federation.schedulers.base import Scheduler
from fedsim.federation.server.evaluator import Evaluator


@dataclass(frozen=True)
class StageContext:
    evaluator: Evaluator
    """It has the federation, the strategy, the `[server]` section and the number of rounds."""
    scheduler: Scheduler
    spec: DataSpec
    is_spec_public: bool
    """Whether it is known to come from the server's own samples alone."""
    data: ClientData
    on_devices: bool
    sections: Mapping[str, Options]
    """The scenario's sections, without the optional ones that it leaves out."""
    noise: NoiseSource
    """For `[privacy]`."""
