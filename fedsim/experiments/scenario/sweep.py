"""The `[sweep]` section."""

from typing import Any

from pydantic import PositiveInt, field_validator

from fedsim.core.directions import Direction
from fedsim.core.options import Options, dotted

TUNE = "tune."


class SweepSettings(Options):
    """What `fedsim sweep` compares: every variant, at every point of the grid, for every seed."""

    variants: dict[str, dict[str, Any]] = {}
    """Named sets of overrides, as in `[sweep.variants.NAME]`. Each may have a `tune` of its own."""
    over: dict[str, Any] = {}
    """A list of values for each key of the grid."""
    tune: dict[str, Any] = {}
    """A grid like `over`, of which only the best values on the validation samples are reported."""
    tune_by: str | None = None
    """What tuning and `--at best` go by on the validation samples, such as "auc". Left out: the
    accuracy, or else the loss."""
    seeds: PositiveInt = 1
    """How many seeds, counted up from `seed`."""
    metrics: list[str] = []
    """The metrics to tabulate and draw. Left empty: the accuracy or error, and the loss."""
    better: dict[str, Direction] = {}
    """Which way each metric of your own is better, as in `better.dice = "higher"`; or "lower".
    Without that, no result of it is marked as the best, and nothing is tuned by it."""
    target: float | None = None
    """The value of the first metric to which a report counts the rounds. Left out: the median of
    the settings' results, to two digits."""
    against: str | None = None
    """A key of the grid to draw along the x axis, in place of the rounds. Each metric is then
    its mean over the second half of a run."""

    budget: PositiveInt | None = None
    """Compare and tune runs at their last evaluation within so many gradient evaluations. Give each
    variant enough rounds to spend them."""

    @field_validator("variants")
    @classmethod
    def _dotted_variants(cls, variants: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        flat = {name: dotted(overrides) for name, overrides in variants.items()}
        for overrides in flat.values():
            cls._lists_of_values({k: v for k, v in overrides.items() if k.startswith(TUNE)})
        return flat

    @field_validator("over", "tune")
    @classmethod
    def _lists_of_values(cls, over: dict[str, Any]) -> dict[str, Any]:
        for key, values in dotted(over).items():
            if not isinstance(values, list) or not values:
                raise ValueError(f"{key} needs a list of values, such as [1, 2]")
        return dotted(over)

    def unused_options(self) -> dict[str, str]:
        unused = {}
        if self.against is not None:
            unused["target"] = "with sweep.against no rounds are counted"
        fixed = [self.tune.keys() <= own.keys() for own in self.variants.values()]
        if fixed and all(fixed):
            unused["tune"] = "every variant sets those keys itself"
        return unused

    @property
    def compares(self) -> bool:
        return bool(self.variants or self.over or self.tune)
