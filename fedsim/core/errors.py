"""The two errors that users see, and help in wording them."""

import difflib
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fedsim.core.locations import is_users_file


class InputError(Exception):
    """A mistake in a scenario, a file or an argument. The message gives cause and remedy."""

    exit_status = 2


class RunError(Exception):
    """A run that had started could not go on. Its folder holds the last checkpoint."""

    exit_status = 1

    def __init__(self, *args: object, advice: str | None = None) -> None:
        """`advice` says how to continue this run, and is printed on a line of its own."""
        super().__init__(*args)
        self._advice = advice

    def __str__(self) -> str:
        return without_advice(self) + (f"\n{self._advice}" if self._advice else "")


class RefusalError(RunError):
    """A device's own reason not to take part. It is the one error whose text the server is told."""


class TurnedAwayError(RunError):
    """The server does not admit this device, and starting it again would not change that."""

    exit_status = 3


def printable(text: str) -> str:
    """A stranger's text as one short line, which cannot steer a terminal."""
    return "".join(character if character.isprintable() else " " for character in text[:400])


def without_advice(error: InputError | RunError) -> str:
    """The message for a caller whose user does not resume the run, such as a sweep."""
    return Exception.__str__(error)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence offering the nearest of `known`; empty when none is near."""
    by_folded = {name.casefold(): name for name in known}
    nearest = difflib.get_close_matches(word.casefold(), by_folded, n=1)
    return f"Did you mean '{by_folded[nearest[0]]}'?" if nearest else ""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence offering the nearest of `known`, or all of them when none is near."""
    names = {name.casefold(): name for name in known}.values()
    return did_you_mean(word, names) or f"Choose from: {abridge(names, limit=30)}."


def abridge(items: Iterable[object], limit: int = 5) -> str:
    """The first few of `items` as text, and how many more there are."""
    texts = [str(item) for item in items]
    more = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + more


def explain(error: BaseException) -> str:
    """An exception in one line, with the last place in the user's own code that it passed."""
    text = f"{type(error).__name__}: {error}"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if is_users_file(Path(frame.filename)):
            return f"{text} ({frame.filename}, line {frame.lineno})"
    return text


@contextmanager
def blame_input(what: str, remedy: str) -> Iterator[None]:
    """Report any failure of user-supplied code as an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{what}: {explain(error)}. {remedy}") from error
