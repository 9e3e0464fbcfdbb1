"""The code that this user has run, and the clusters that she has joined, for each scenario.

The records lie in her home folder, where a run folder that she is sent can put nothing.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import all_suffixes
from pathlib import Path

from pydantic import BaseModel, ValidationError

from fedsim.core import user_files
from fedsim.core.locations import state_folder
from fedsim.core.storage.atomic import write_atomically


class Approval(BaseModel, frozen=True):
    place: str
    """The file of the code, or the address of the cluster."""
    follows_edits: bool = False
    """Whether it holds for whatever is at that place, as it does in the user's own project."""
    content: str | None = None
    """A digest of the file, and of those that it imports from beside it."""
    inode: tuple[int, int] | None = None
    """Its number and time of change, which no copy shares, and which moving a folder keeps."""

    @classmethod
    def of_file(cls, file: Path, follows_edits: bool) -> "Approval":
        content, inode = None, None
        with suppress(OSError):
            status = file.stat()
            inode = status.st_ino, status.st_ctime_ns
            sources = [(p.relative_to(file.parent), user_files.read(p)) for p in _sources(file)]
            content = digest([(name.as_posix(), source) for name, source in sources])
        return cls(place=str(file), follows_edits=follows_edits, content=content, inode=inode)

    def covers(self, other: "Approval") -> bool:
        if self.place == other.place:
            return self.follows_edits or self.content == other.content
        if self.content is None or self.content != other.content:
            return False
        return self.inode == other.inode or _adds_no_code(Path(other.place), Path(self.place))


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


_unsaved: dict[Path, Approval] = {}
"""Where the home folder cannot be written, approvals last as long as the process."""


def is_approved(subject: str, now: Approval) -> bool:
    """Code that turns out to have moved is known at its new place from now on, for all its runs."""
    waiting, seen = _stored(subject), set()
    while waiting:
        if (approval := waiting.pop()) in seen:
            continue
        seen.add(approval)
        moves = digest(["moved from", approval.place])
        if approval.covers(now):
            has_moved = approval.place != now.place and approval.inode == now.inode
            if approval.follows_edits and has_moved:  # a copy may be somebody else's to edit
                store(moves, now.model_copy(update={"follows_edits": True}))
            return True
        waiting += _stored(moves) if approval.follows_edits else []
    return False


def _stored(subject: str) -> list[Approval]:
    folder = state_folder("approvals") / subject
    found = [approval for path, approval in _unsaved.items() if path.parent == folder]
    with suppress(OSError):
        for path in folder.glob("*.json"):
            with suppress(OSError, ValidationError):
                found.append(Approval.model_validate_json(path.read_bytes()))
    return found


def store(subject: str, approval: Approval) -> None:
    if approval in _stored(subject):
        return
    path = state_folder("approvals") / subject / f"{digest(approval.place)}.json"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, approval.model_dump_json())
    except OSError:
        _unsaved[path] = approval


def _sources(file: Path) -> list[Path]:
    return list(user_files.with_imports(file, file.parent, set()))


def _adds_no_code(copy: Path, original: Path) -> bool:
    """The copy's folder goes on the import path, where any library may pick up a further module."""
    compared = set(_sources(copy))
    try:
        return all(
            path.read_bytes() == (original.parent / path.relative_to(copy.parent)).read_bytes()
            for path in _importable(copy.parent, set())
            if path not in compared
        )
    except OSError:
        return False


def _importable(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Cached bytecode is not among them: the user's modules are always compiled anew."""
    if folder.resolve() in visited:
        return
    visited.add(folder.resolve())
    for entry in list(os.scandir(folder)):
        if entry.is_dir():
            if "." not in entry.name or entry.name.lower().endswith((".dist-info", ".egg-info")):
                yield from _importable(Path(entry), visited)
        elif entry.name.endswith((*all_suffixes(), "entry_points.txt")):
            is_cached = folder.name == "__pycache__" and entry.name.count(".") > 1
            yield from [] if is_cached and entry.name.endswith(".pyc") else [Path(entry)]
