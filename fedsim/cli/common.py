"""What all commands share, those of plug-ins included."""

import gc
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from fedsim.core.columns import aligned
from fedsim.core.errors import InputError, RunError
from fedsim.core.storage.disk_space import UNWRITABLE, scratch_root
from fedsim.experiments.runs.signals import Interrupted
from fedsim.experiments.scenario.draft import parse_override

NewRunFolder = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The run folder. Default: a new one under runs/.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Override a key, as in client.lr=0.1. May be repeated."
    ),
]
TrustCode = Annotated[
    bool,
    typer.Option(
        "--trust-code", help="Let somebody else's run folder run its Python and join its cluster."
    ),
]
AcceptChanges = Annotated[
    bool, typer.Option("--accept-changes", help="Go on although a file of the run was edited.")
]


@contextmanager
def exit_codes() -> Iterator[None]:
    """2 for a mistake in the input, 1 for a failed run, and 128 plus the number for a signal."""
    try:
        yield
    except (InputError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        raise typer.Exit(error.exit_status) from error
    except OSError as error:
        if error.errno not in UNWRITABLE:
            raise
        place = f" ({error.filename})" if error.filename else ""
        print(f"Error: {error.strerror}{place}. Fix that, and try again.", file=sys.stderr)
        raise typer.Exit(1) from error
    except KeyboardInterrupt as stop:
        number = stop.signal_number if isinstance(stop, Interrupted) else signal.SIGINT
        raise typer.Exit(128 + number) from stop


@contextmanager
def quick_imports() -> Iterator[None]:
    """Pause garbage collection: importing PyTorch makes a million objects and no garbage."""
    is_first_import = "torch" not in sys.modules
    gc.disable()
    try:
        yield
    except FileNotFoundError:
        scratch_root()  # raises if that is full: with dill installed, PyTorch's import needs it
        raise
    finally:
        if is_first_import:
            gc.freeze()
        gc.enable()


def parse_overrides(overrides: list[str] | None) -> dict[str, Any]:
    return dict(map(parse_override, overrides or []))


def print_summary(summary: dict[str, Any], folder: Path) -> None:
    from fedsim.experiments.runs.display import device_table, headline_metrics, model_figures

    seconds, void_rounds = summary.get("seconds"), summary.get("void_rounds")
    lines = {
        "status": summary["status"],
        "rounds": str(summary["rounds"])
        + ("" if seconds is None else f" in {seconds:.1f} s")
        + (f", of which {void_rounds} were void" if void_rounds else ""),
        **({"best round": str(summary["best_round"])} if "best_round" in summary else {}),
        **headline_metrics(summary),
        **model_figures(summary),
    }
    if (epochs := summary.get("local_epochs")) is not None:
        lines["local epochs"] = f"{round(epochs, 2):,.10g}"
    if "bytes_up" in summary:  # a private run may withhold its counts
        up, down = summary["bytes_up"] / 1e6, summary["bytes_down"] / 1e6
        decimals = 2 if max(up, down) >= 0.1 else 4
        lines["megabytes"] = f"{up:,.{decimals}f} up, {down:,.{decimals}f} down"
    if (simulated := summary.get("simulated_seconds")) is not None:
        lines["simulated time"] = f"{simulated:,.1f} s"
    lines["run folder"] = str(folder)
    print_table([*map(list, lines.items())])
    if devices := summary.get("devices"):
        print()
        print_table(device_table(devices))
    if absent := summary.get("unevaluated"):
        print(f"\nThe pooled metrics above lack the samples of {', '.join(absent)}.")


def print_table(rows: list[list[str]]) -> None:
    print(aligned(rows))
