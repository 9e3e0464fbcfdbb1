"""The `fedsim` command."""

import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

import fedsim
from fedsim.errors import InputError, RunError
from fedsim.runs.stopping import Interrupted
from fedsim.scenario.draft import parse_override

app = typer.Typer(
    help="Simulate federated learning. Try `fedsim run`, then `fedsim list`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Override a scenario key, as in client.lr=0.1. May be repeated.",
    ),
]
StopAfter = Annotated[
    int | None, typer.Option(metavar="ROUND", help="Stop after this round, ready to be resumed.")
]


class _StandardError(logging.Handler):
    """Looks `sys.stderr` up each time, because a live progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)


@contextmanager
def exit_codes() -> Iterator[None]:
    """2 for a mistake in the input, 1 for a failed run, and 128 plus the number for a signal."""
    try:
        yield
    except (InputError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from error
    except KeyboardInterrupt as stop:
        number = stop.signal_number if isinstance(stop, Interrupted) else signal.SIGINT
        raise typer.Exit(128 + number) from stop


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"fedsim {version('fedsim-lab')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    logger = logging.getLogger("fedsim")
    logger.handlers, logger.propagate = [_StandardError()], False


@app.command()
def run(
    scenario: Annotated[
        str | None, typer.Argument(help="A TOML file or a bundled name. Default: demo.")
    ] = None,
    overrides: Overrides = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The run folder. Default: a new one under runs/."),
    ] = None,
    stop_after: StopAfter = None,
) -> None:
    """Train a federation and write its run folder."""
    with exit_codes():
        changes = _parse(overrides)
        _print_result(fedsim.run(scenario, overrides=changes, out=out, stop_after=stop_after))


@app.command()
def resume(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")],
    overrides: Overrides = None,
    stop_after: StopAfter = None,
) -> None:
    """Continue a run from its last checkpoint.

    --set may change rounds, data.path and the runtime.
    """
    with exit_codes():
        changes = _parse(overrides)
        _print_result(fedsim.resume(folder, overrides=changes, stop_after=stop_after))


@app.command("list")
def list_names(
    name: Annotated[str | None, typer.Argument(help="Show this one's options.")] = None,
) -> None:
    """List scenarios, strategies, models and data sets."""
    from fedsim.cli.listing import show

    with exit_codes():
        show(name)


def _parse(overrides: list[str] | None) -> dict[str, Any]:
    return dict(map(parse_override, overrides or []))


def _print_result(result: "fedsim.Result") -> None:
    from fedsim.runs.display import aligned, headline_metrics

    summary = result.summary
    lines = {
        "status": summary["status"],
        "rounds": f"{summary['rounds']} in {summary['seconds']:.1f} s",
        **headline_metrics(summary),
        "local epochs": f"{summary['local_epochs']:,.10g}",
        "run folder": str(result.folder),
    }
    print(aligned(lines))


def main() -> None:
    app(prog_name="fedsim")
