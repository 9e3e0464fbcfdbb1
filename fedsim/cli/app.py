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
from fedsim.scenario.draft import parse_grid, parse_override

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

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._said:  # a sweep's runs repeat notices
            self._said.add(message)
            print(message, file=sys.stderr)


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


@app.command()
def sweep(
    scenario: Annotated[str, typer.Argument(help="A TOML file or a bundled name.")],
    over: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B,C", help="Values to try for a key. May be repeated."),
    ] = None,
    seeds: Annotated[int | None, typer.Option(metavar="N", help="How many seeds.")] = None,
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder. Default: runs/SCENARIO.")
    ] = None,
) -> None:
    """Run a scenario with several settings and compare them.

    Run again, it does only what is missing.
    """
    from fedsim.cli.sweeping import sweep_and_compare

    with exit_codes():
        changes = _parse(overrides) | ({} if seeds is None else {"sweep.seeds": seeds})
        sweep_and_compare(scenario, changes, dict(map(parse_grid, over or [])), out)


@app.command()
def check(
    strategy: Annotated[str, typer.Argument(help="A strategy's name, or file.py:Class.")],
    overrides: Overrides = None,
) -> None:
    """Test a strategy against the contract that all built-in ones keep."""
    from fedsim.cli.checking import check_strategy

    with exit_codes():
        check_strategy(strategy, _parse(overrides))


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
