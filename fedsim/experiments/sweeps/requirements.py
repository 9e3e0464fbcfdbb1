"""What a sweep's runs must measure for it to tune and compare them."""

from fedsim.core import user_code
from fedsim.core.directions import direction_of, measure_of
from fedsim.core.errors import InputError, suggest
from fedsim.experiments.scenario.scenario import Scenario
from fedsim.experiments.scenario.sweep import SweepSettings
from fedsim.federation.requirements import Requirements

_ALWAYS_OFFERED = ("accuracy", "loss", "rmse", "perplexity")


def require_comparable(settings: SweepSettings, scenario: Scenario) -> None:
    counted = settings.metrics[0] if settings.metrics and settings.target is not None else None
    for key, metric in (("tune_by", settings.tune_by), ("target", counted)):
        if metric is not None and direction_of(metric, settings.better) is None:
            raise InputError(
                f"sweep.{key}: it is not known which way '{metric}' is better. Set "
                f'sweep.better.{measure_of(metric)} = "higher" or "lower".'
            )
    further = scenario.model.metrics or []
    if settings.tune_by is not None and not user_code.is_reference(further):
        offered = [*_ALWAYS_OFFERED, *([further] if isinstance(further, str) else further)]
        if settings.tune_by not in offered:
            raise InputError(
                f"sweep.tune_by: the runs would not measure '{settings.tune_by}'. Add it to "
                f"model.metrics. {suggest(settings.tune_by, offered)}"
            )


def require_validation(scenario: Scenario) -> None:
    """Personal models can be judged only on the clients' own samples."""
    needs = Requirements.of(scenario.strategy)
    is_personal = (needs.has_personal_models and needs.shares_model) or needs.keeps_a_part
    if not (
        scenario.partition.validation_fraction
        or (scenario.data.validation_fraction and not is_personal)
    ):
        raise InputError(
            "sweep.tune: settings are chosen on validation samples, never on the test samples. "
            f"Set {'partition' if is_personal else 'data'}.validation_fraction = 0.1."
        )
