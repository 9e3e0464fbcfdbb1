"""Finding the options that were set and have no effect."""

from collections.abc import Mapping
from typing import Any

from fedsim.core.options import Options
from fedsim.federation.requirements import Requirements
from fedsim.federation.schedulers.efforts import EffortRule

Reasons = dict[str, str]


def unused_option_notices(
    prefix: str, options: Options, reasons: Reasons, defaults: Mapping[str, Any] | None = None
) -> dict[str, str]:
    """The notices by key. An option at its default gets none: a saved scenario lists them all.

    `defaults` are those that the data set puts in place of the section's own.
    """
    changed = options.model_dump(exclude_defaults=True) if reasons else {}
    return {
        f"{prefix}{option}": f"{prefix}{option} has no effect: {reason.rstrip('.')}."
        for option, reason in reasons.items()
        if option in changed and changed[option] != (defaults or {}).get(option, ...)
    }


def scenario_notices(sections: Mapping[str, Any]) -> dict[str, str]:
    across = _across_sections(sections)
    notices: dict[str, str] = {}
    for name, section in sections.items():
        if section is not None:
            reasons = section.unused_options() | across.get(name, {})
            defaults = sections["data"].defaults.get(name)
            notices |= unused_option_notices(f"{name}.", section, reasons, defaults)
    return notices


def _across_sections(sections: Mapping[str, Any]) -> dict[str, Reasons]:
    needs = Requirements.of(sections["strategy"])
    reasons: dict[str, Reasons] = {"server": {}}
    if not needs.evaluates_own_models:
        reasons["server"]["evaluate_models"] = "this strategy's clients have no models of their own"
    if needs.selects_cohort:
        reasons["server"] |= dict.fromkeys(
            ("sampling", "cohorts"), "the strategy chooses the cohort"
        )
    if needs.is_asynchronous:
        options = "sampling", "cohorts", "quorum"
        reasons["server"] |= dict.fromkeys(options, "asynchronous rounds have no cohort")
    if needs.pools_data:
        pooled = "this strategy pools the data in one client"
        cohorts = ("clients_per_round", "sampling", "cohorts", "quorum", "deadline")
        reasons["server"] |= dict.fromkeys(cohorts, pooled)
        if sections["devices"] is not None:
            reasons["devices"] = dict.fromkeys(sections["devices"].option_names(), pooled)
    for name, section in sections.items():
        if isinstance(section, EffortRule):
            reasons["client"] = dict.fromkeys(
                ("epochs", "steps"), f"[{name}] decides each client's epochs"
            )
    return reasons
