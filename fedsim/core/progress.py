"""A live progress bar, for a terminal or a notebook."""

import html
import sys
import time
from abc import ABC, abstractmethod
from importlib import import_module

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_SECONDS_BETWEEN_UPDATES = 0.2


class Bar(ABC):
    """It appears at its first update."""

    total: int

    @staticmethod
    def of(unit: str, total: int) -> "Bar | None":
        """None where standard error is a pipe or a file."""
        console = Console(stderr=True, soft_wrap=True)
        if console.is_jupyter:
            return _NotebookBar(unit, total)
        return _TerminalBar(unit, total, console) if console.is_interactive else None

    @abstractmethod
    def update(self, completed: int, text: str = "") -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class _TerminalBar(Bar):
    def __init__(self, unit: str, total: int, console: Console) -> None:
        self._progress = Progress(
            TextColumn(unit),
            MofNCompleteColumn(),
            BarColumn(bar_width=20),
            TimeRemainingColumn(elapsed_when_finished=True),
            TextColumn("{task.description}", markup=False),
            console=console,
            redirect_stdout=False,
        )
        self.total = total
        self._task = self._progress.add_task("", total=total)

    def update(self, completed: int, text: str = "") -> None:
        self._progress.update(self._task, completed=completed, total=self.total, description=text)
        self._progress.start()

    def close(self) -> None:
        if self._progress.live.is_started:
            self._progress.stop()


class _NotebookBar(Bar):
    """Plain HTML. The bar of rich would need widgets, which a saved notebook does not keep."""

    def __init__(self, unit: str, total: int) -> None:
        self._unit, self.total = unit, total
        self._handle = import_module("IPython.display").DisplayHandle()
        self._content: dict[str, str] = {}
        self._shown = 0.0

    def update(self, completed: int, text: str = "") -> None:
        is_first, line = not self._content, f"{self._unit} {completed}/{self.total}  {text}"
        bar = f'<progress value="{completed}" max="{self.total}"></progress>'
        self._content = {"text/plain": line, "text/html": f"{bar} {html.escape(line)}"}
        if is_first or time.monotonic() - self._shown > _SECONDS_BETWEEN_UPDATES:
            (self._handle.display if is_first else self._handle.update)(self._content, raw=True)
            self._shown = time.monotonic()

    def close(self) -> None:
        if self._content:
            self._handle.update(self._content, raw=True)


def announce(text: str) -> None:
    """A line of progress that the caller has asked for, however logging is set up."""
    print(text, file=sys.stderr)
