"""Holding a stored run to the files and objects that it was made with."""

from typing import Any

from fedsim.core import user_code
from fedsim.core.errors import InputError, abridge
from fedsim.core.options import dotted
from fedsim.experiments.run_folder import RunFolder
from fedsim.experiments.runs.fingerprints import (
    LIVE_KEYS,
    Fingerprints,
    describe_object,
    named_paths,
)
from fedsim.experiments.runs.migrations import earlier_defaults
from fedsim.experiments.scenario.scenario import Scenario


def changes_in(folder: RunFolder, scenario: Scenario, fingerprints: Fingerprints) -> list[str]:
    """What is not as the run last had it, in words."""
    manifest, stored = folder.read_json(folder.manifest), folder.read_scenario()
    with folder.reading():
        changed = fingerprints.changed_since(manifest, scenario.document)
        before = earlier_defaults(manifest, stored) | dotted(stored)
        changed += map(describe_object, _replaced(stored, before, scenario))
    return list(dict.fromkeys(changed))


def refuse_to_resume(changed: list[str]) -> InputError:
    return InputError(
        f"{abridge(changed)} changed since the run began, so it would end as a mixture of two "
        "experiments. Undo that, or go on all the same with --accept-changes "
        "(accept_changes=True in Python)."
    )


def _replaced(stored: dict[str, Any], before: dict[str, Any], scenario: Scenario) -> list[str]:
    """The arguments whose object has another name than before, or as a strategy other options."""
    now = dotted(scenario.document)
    paths = named_paths(stored).keys() & named_paths(scenario.document).keys()

    def differs(key: str) -> bool:
        values = before.get(key), now.get(key)
        has_moved = key in paths or all(map(user_code.is_reference, values))
        return values[0] != values[1] and not has_moved

    keys = {argument: {key} for argument, key in LIVE_KEYS.items() if argument != "data"}
    # An option that is neither stored nor set came with a later release.
    keys["strategy"] |= {key for key in before if key.startswith("strategy.")}
    keys["strategy"] |= {f"strategy.{name}" for name in scenario.strategy.model_fields_set}
    return [argument for argument, own in keys.items() if any(map(differs, own))]
