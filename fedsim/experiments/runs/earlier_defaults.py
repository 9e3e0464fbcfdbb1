"""A run goes on with the defaults that it began with, where its stored scenario leaves them out."""

from dataclasses import replace

from fedsim.experiments.scenario.scenario import Scenario

_LAST_FORMAT_WITH_THEM = 2


def fits_in_public(format: int, scenario: Scenario) -> bool:
    """Whether it is a private run that keeps the clients' samples out of its specification."""
    is_private = scenario.privacy is not None and scenario.privacy.adds_noise
    return is_private and not has_earlier_defaults(format)


def has_earlier_defaults(format: int) -> bool:
    return format <= _LAST_FORMAT_WITH_THEM


def with_defaults_of(format: int, scenario: Scenario) -> Scenario:
    """The document stays as it is stored."""
    if not has_earlier_defaults(format):
        return scenario
    client = scenario.client
    defaults = {
        ("strategy", "safeguard"): False,
        ("strategy", "control"): "steps" if client.is_plain_sgd else "gradient",
        ("privacy", "noise_seed"): 0,
    }
    for (name, option), value in defaults.items():
        section = getattr(scenario, name)
        is_ours = type(section).__module__.startswith("fedsim.")
        if is_ours and getattr(section, option, value) is None:
            scenario = replace(scenario, **{name: section.model_copy(update={option: value})})
    return scenario
