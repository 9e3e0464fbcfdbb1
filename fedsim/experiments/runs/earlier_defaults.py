"""A run goes on with the defaults that it began with, where its stored scenario leaves them out."""

from dataclasses import replace
from typing import Any

from fedsim.experiments.scenario.scenario import Scenario

_LAST_FORMAT_WITH_THEM = 2


def fits_in_public(format: int, scenario: Scenario) -> bool:
    """Whether it is a private run that keeps the clients' samples out of its specification."""
    is_private = scenario.privacy is not None and scenario.privacy.adds_noise
    return is_private and format > _LAST_FORMAT_WITH_THEM


def earlier_defaults(format: int, scenario: Scenario) -> dict[str, Any]:
    """By key, for the options that the scenario leaves out."""
    if format > _LAST_FORMAT_WITH_THEM:
        return {}
    defaults = {
        "strategy.safeguard": False,
        "strategy.alpha": 0.01,
        "compression.error_feedback": False,
        "privacy.noise_seed": 0,
    } | ({} if scenario.client.is_plain_sgd else {"strategy.control": "gradient"})

    def is_left_out(key: str) -> bool:
        name, option = key.split(".")
        section = getattr(scenario, name)
        is_ours = type(section).__module__.startswith("fedsim.")
        return is_ours and getattr(section, option, False) is None

    return {key: value for key, value in defaults.items() if is_left_out(key)}


def with_defaults_of(format: int, scenario: Scenario) -> Scenario:
    """The document stays as it is stored."""
    for key, value in earlier_defaults(format, scenario).items():
        name, option = key.split(".")
        section = getattr(scenario, name).model_copy(update={option: value})
        scenario = replace(scenario, **{name: section})
    return scenario
