"""A search's progress: a bar in a terminal or a notebook, and otherwise a line now and then."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from fedsim.core.progress import Bar

from .search import Search


@contextmanager
def progress_of(search: Search, name: str, quiet: bool) -> Iterator[None]:
    bar = None if quiet else Bar.of(name, search.planned)

    def show(loss: float) -> None:
        text = f"matching loss {loss:.4g}"
        if bar is not None:
            bar.total = search.planned  # it grows whenever the search decides on another cycle
            bar.update(search.done, text)
        elif not quiet and search.done % math.ceil(search.planned / 10) == 0:
            print(f"{name} {search.done}/{search.planned}  {text}", file=sys.stderr, flush=True)

    search.show_progress = show
    try:
        yield
    finally:
        if bar is not None:
            bar.close()
