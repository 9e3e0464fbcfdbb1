"""Telling the user of options that were set and have no effect."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedsim.options import Options


def unused_option_notices(
    prefix: str, options: Options, reasons: Mapping[str, str], defaults: Mapping[str, Any]
) -> Iterator[str]:
    """An option at its default goes unmentioned, since a saved scenario spells every one out.

    `defaults` are those that the data set puts in place of the section's own.
    """
    changed = options.model_dump(exclude_defaults=True) if reasons else {}
    for option, reason in reasons.items():
        if option in changed and (option not in defaults or changed[option] != defaults[option]):
            yield f"{prefix}{option} has no effect: {reason.rstrip('.')}."
