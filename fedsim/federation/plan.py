"""What is settled about a federation before its scheduler and its stages are built."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from fedsim.core.options import Options
from fedsim.data.samples import ClientData
from fedsim.data.spec import DataSpec
from fedsim.federation.requirements import Requirements
from fedsim.federation.server.own_samples import OwnSamples
from fedsim.federation.settings import ServerSettings
from fedsim.federation.strategy import Federation, Strategy
from fedsim.training.noise import NoiseSource
from fedsim.training.sharing import Sharing


@dataclass(frozen=True)
class Plan:
    federation: Federation
    strategy: Strategy
    server: ServerSettings
    rounds: int
    sharing: Sharing
    spec: DataSpec
    is_spec_public: bool
    """Whether `spec` is known to come from the server's own samples alone."""
    data: ClientData
    """For real devices, made-up samples."""
    on_devices: bool
    sections: Mapping[str, Options]
    """The scenario's sections, without the optional ones that it leaves out."""
    noise: NoiseSource
    """For `[privacy]`."""
    server_samples: OwnSamples | None = None
    settled_noise: float | None = None
    """The noise multiplier that a resumed run found for `privacy.epsilon` when it began."""

    @cached_property
    def requirements(self) -> Requirements:
        return Requirements.of(self.strategy)

    @property
    def has_global_model(self) -> bool:
        """Whether the server can evaluate any model on its own samples."""
        if not self.requirements.shares_model:
            return self.requirements.own_models or not self.on_devices
        return self.requirements.has_global_model and not self.sharing.keeps
