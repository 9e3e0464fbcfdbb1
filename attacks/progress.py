"""A search's progress: a bar in a terminal, and otherwise a line now and then."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from .search import Search


@contextmanager
def progress_of(search: Search, name: str, quiet: bool) -> Iterator[None]:
    """The total grows whenever the search decides on another cycle."""
    console = Console(stderr=True, quiet=quiet)
    live = console.is_interactive or console.is_jupyter
    columns = MofNCompleteColumn(), BarColumn(20), TimeRemainingColumn()
    with Progress(
        TextColumn(name),
        *columns,
        TextColumn("{task.description}"),
        console=console,
        disable=quiet or not live,
    ) as bar:
        task = bar.add_task("", total=None)

        def show(loss: float) -> None:
            text = f"matching loss {loss:.4g}"
            bar.update(task, completed=search.done, total=search.planned, description=text)
            if not live and search.done % math.ceil(search.planned / 10) == 0:
                console.out(f"{name} {search.done}/{search.planned}  {text}", highlight=False)

        search.show_progress = show
        yield
