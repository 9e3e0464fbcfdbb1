"""Keeping somebody else's run folder from running Python or joining a cluster unasked.

Nothing in a folder can show whose it is, since its sender wrote all of it. So a run is the user's
own if she has run that very scenario, with that code: see `approvals`.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedsim.core import user_code
from fedsim.core.errors import InputError, abridge
from fedsim.experiments.run_folder import RunFolder
from fedsim.experiments.runs.approvals import Approval, digest, is_approved, store
from fedsim.experiments.runs.fingerprints import without_folders
from fedsim.experiments.scenario.draft import FLOWER_APP, FLOWER_PROJECT, Draft

_ADDRESS, _APP = "runtime.address", f"{FLOWER_APP}.path"
_CHANGEABLE = ("rounds", "runtime", "server")
"""A resume may change these, and none of them is an argument of the user's code."""


@dataclass(frozen=True)
class Consent:
    """What the caller allows a stored run."""

    trust_code: bool = False
    accept_changes: bool = False


NO_CONSENT = Consent()


@dataclass(frozen=True)
class _Demand:
    """A file that a scenario would run, or without one, a cluster that it would join."""

    key: str
    value: str
    file: Path | None

    def approval(self, follows_edits: bool) -> Approval:
        if self.file is None:
            return Approval(place=self.value)
        return Approval.of_file(self.file, follows_edits)

    def __str__(self) -> str:
        if self.file is None:
            return f"join the Ray cluster at {self.value}"
        return f"run the code of {self.file.parent if self.key == _APP else self.file}"


def remember(document: dict[str, Any], folder: Path) -> None:
    """Make the runs of this scenario the user's own. Relative paths start at `folder`."""
    for demand in _demands(document, folder):
        store(_subject(document, demand), demand.approval(follows_edits=True))


def require_trust(
    stored: dict[str, Any], draft: Draft, consent: Consent, replaced: Collection[str] = ()
) -> None:
    """Refuse a draft that comes from a run folder, unless the user has approved what it asks for.

    `stored` is the whole scenario, before any override. What the caller has overridden, or
    `replaced` by an object, is her own choice.
    """
    if draft.file is None or (run := _run_around(draft.file)) is None:
        return
    refused = []
    for demand in _demands(draft.values, draft.file.parent, {*replaced, *draft.overridden}):
        subject, now = _subject(stored, demand), demand.approval(follows_edits=False)
        if is_approved(subject, now):
            continue
        if consent.trust_code:
            store(subject, now)
        else:
            refused.append(str(demand))
    if refused:
        raise InputError(
            f"{run} would {abridge(dict.fromkeys(refused), limit=20)}, and fedsim has no record "
            "that you ran it so. If you have read that code, or the run is yours, give "
            "--trust-code (trust_code=True in Python). It is needed only once."
        )


def _run_around(file: Path) -> Path | None:
    """The run folder that a scenario file lies in. A run on devices has one in `submitted`."""
    for place in dict.fromkeys([file.absolute().parent, file.resolve().parent]):
        run = RunFolder(place.parent if place.name == "submitted" else place)
        if run.scenario.exists() and run.manifest.exists():
            return run.path
    return None


def _subject(document: dict[str, Any], demand: _Demand) -> str:
    """The other settings count, or a stranger could call the user's code with any arguments."""
    settings = without_folders({k: v for k, v in document.items() if k not in _CHANGEABLE})
    return digest([demand.key, sorted(settings.items())])


def _demands(
    document: dict[str, Any], folder: Path, chosen: Collection[str] = ()
) -> Iterator[_Demand]:
    """Those that are not under the `chosen` keys. A `[sweep]` can give any key a list of values."""
    leaves = list(_leaves(document, ()))
    values = {".".join(path): value for path, value in leaves}
    may_use_ray = values.get("runtime.kind") == "ray" or "sweep" in document
    if FLOWER_APP in document and _APP not in values:
        leaves.append(((FLOWER_APP, "path"), ""))
    prefixes = [tuple(key.split(".")) for key in chosen]
    for path, value in leaves:
        key = ".".join(path)
        if any(path[: len(prefix)] == prefix for prefix in prefixes):
            continue
        if key.endswith(_ADDRESS) and may_use_ray:
            yield _Demand(key, str(value), None)
        elif key.endswith(_APP):
            yield _Demand(key, value, user_code.anchor_path(str(value), folder) / FLOWER_PROJECT)
        elif user_code.is_reference(value):
            yield _Demand(key, value, user_code.anchor_path(user_code.without_name(value), folder))


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _leaves(inner, (*path, name))
    elif isinstance(value, list):
        for inner in value:
            yield from _leaves(inner, path)
    else:
        yield path, value
