"""The `[privacy]` section."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    field_validator,
    model_validator,
)

from fedsim.core.options import Options, dotted
from fedsim.federation.stages.privacy.accounting import Accountant


class PrivacySettings(Options):
    """Differential privacy. It is off unless the section is present."""

    unit: Literal["client", "sample"] = "client"
    """What is protected: all of a client's data, or each sample, by DP-SGD in local training."""
    clip_norm: PositiveFloat = 1.0
    """The largest norm of a client's step in a round, or of a sample's gradient (C)."""
    noise_multiplier: NonNegativeFloat | None = None
    """The noise's deviation, in units of `clip_norm`. 0 only clips."""
    epsilon: PositiveFloat | None = None
    """In place of `noise_multiplier`: the least noise that keeps the whole run within this."""
    delta: float = Field(1e-5, gt=0, lt=1)
    """The delta that goes with epsilon."""
    noise_at: Literal["server", "client"] = "server"
    """Noise on the cohort's sum protects against those who see the model. Noise on each client
    also protects against the server. With `unit = "sample"` it is always on the client."""
    accountant: Accountant = "rdp"
    """Rényi divergences, or the tighter privacy loss distributions."""
    noise_seed: NonNegativeInt | None = None
    """Makes the noise repeatable, for research. The model is then not private, since anyone can
    draw that noise again. Left out: it is secret."""
    buffers: Literal["withhold", "send"] = "withhold"
    """Buffers, such as BatchNorm's statistics, are computed from the server's own samples, or are
    sent by the clients without noise, which epsilon does not cover."""
    variances: dict[str, PositiveFloat] = {}
    """Anisotropic noise: relative variances by layer or parameter name; 1 for those not named."""
    variances_file: Path | None = None
    """The same for each coordinate: a safetensors file with the trainable parameters' names."""
    risk_client: NonNegativeInt | None = None
    """Estimate the relative entropy to a run in which this client has other samples."""
    risk_samples: list[NonNegativeInt] = Field([0], min_length=1)
    """Which of that client's samples the first test samples replace."""

    @property
    def adds_noise(self) -> bool:
        """If not, it only clips, and there is no guarantee to keep."""
        return self.noise_multiplier != 0

    def unused_options(self) -> dict[str, str]:
        unused = {}
        if self.risk_client is None:
            unused["risk_samples"] = "privacy.risk_client is not set"
        if not self.adds_noise:
            unused |= dict.fromkeys(("delta", "accountant"), "without noise, epsilon is infinite")
        return unused

    @model_validator(mode="before")
    @classmethod
    def _dp_sgd_is_on_the_client(cls, given: Any) -> Any:
        is_dp_sgd = isinstance(given, dict) and given.get("unit") == "sample"
        return {"noise_at": "client"} | given if is_dp_sgd else given

    @field_validator("variances", mode="before")
    @classmethod
    def _dotted_names(cls, variances: Any) -> Any:
        return dotted(variances) if isinstance(variances, dict) else variances

    @model_validator(mode="after")
    def _one_way_to_set_the_noise(self) -> Self:
        if (self.noise_multiplier is None) == (self.epsilon is None):
            raise ValueError("set either privacy.noise_multiplier or privacy.epsilon")
        return self

    @model_validator(mode="after")
    def _fits_the_unit(self) -> Self:
        of_clients = {
            "noise_at": self.noise_at == "server",
            "variances": self.variances,
            "variances_file": self.variances_file,
            "risk_client": self.risk_client is not None,
        }
        for option, is_set in of_clients.items() if self.unit == "sample" else ():
            if is_set:
                raise ValueError(
                    f'unit = "sample" adds isotropic noise in local training. Leave '
                    f"privacy.{option} out"
                )
        return self
