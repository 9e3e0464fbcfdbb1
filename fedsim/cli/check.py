"""`fedsim check`."""

import textwrap
from typing import Any

from fedsim.core.errors import InputError, RunError
from fedsim.core.notices import collected_notices
from fedsim.core.storage.disk_space import scratch_folder
from fedsim.experiments.contract import Harness, run_checks


def check_strategy(name: str, overrides: dict[str, Any]) -> None:
    if others := [key for key in overrides if not key.startswith("strategy.")]:
        raise InputError(f"{others[0]}: the checks bring their own scenarios. Set strategy.* only.")
    options = {key.removeprefix("strategy."): value for key, value in overrides.items()}
    outcomes = []
    with scratch_folder() as folder, collected_notices():
        for result in run_checks(Harness(options | {"name": name}, folder)):
            print(f"{result.outcome:<8} {result.check}", flush=True)
            if result.detail:
                print(textwrap.indent(result.detail, " " * 9))
            outcomes.append(result.outcome)
    if "failed" in outcomes or "passed" not in outcomes:
        raise RunError(f"{name} passed {outcomes.count('passed')} of {len(outcomes)} checks.")
