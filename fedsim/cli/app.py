"""The `fedsim` command."""

import atexit
import gc
import json
import logging
import math
import sys
from importlib.metadata import entry_points, version
from pathlib import Path
from typing import Annotated

import typer

import fedsim
from fedsim.cli import deploying, workloads
from fedsim.cli.common import Overrides, exit_codes, parse_overrides, print_summary
from fedsim.errors import InputError
from fedsim.privacy import accounting
from fedsim.scenario.draft import parse_grid

app = typer.Typer(
    help="Simulate federated learning. Try `fedsim run`, then `fedsim list`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

StopAfter = Annotated[
    int | None, typer.Option(metavar="ROUND", help="Stop after this round, ready to be resumed.")
]


class _StandardError(logging.Handler):
    """Looks `sys.stderr` up each time, because a live progress bar replaces it."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message, is_event = record.getMessage(), record.name.startswith("fedsim.deploy")
        if is_event or message not in self._said:  # a sweep's runs repeat notices
            self._said |= set() if is_event else {message}
            print(message, file=sys.stderr)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"fedsim {version('fedsim-lab')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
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
        changes = parse_overrides(overrides)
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
        changes = parse_overrides(overrides)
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
        changes = parse_overrides(overrides) | ({} if seeds is None else {"sweep.seeds": seeds})
        sweep_and_compare(scenario, changes, dict(map(parse_grid, over or [])), out)


@app.command()
def check(
    strategy: Annotated[str, typer.Argument(help="A strategy's name, or file.py:Class.")],
    overrides: Overrides = None,
) -> None:
    """Test a strategy against the contract that all built-in ones keep."""
    from fedsim.cli.checking import check_strategy

    with exit_codes():
        check_strategy(strategy, parse_overrides(overrides))


@app.command()
def epsilon(
    rate: Annotated[
        float, typer.Option(metavar="Q", min=0, max=1, help="The Poisson sampling rate.")
    ],
    noise: Annotated[float, typer.Option(metavar="SIGMA", min=0, help="The noise multiplier.")],
    steps: Annotated[int, typer.Option(metavar="N", min=0, help="How many rounds.")],
    delta: Annotated[float, typer.Option(metavar="D", help="Between 0 and 1.")] = 1e-5,
    tight: Annotated[
        bool, typer.Option("--tight", help="Use PLD accounting in place of RDP.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON; null is infinity.")] = False,
) -> None:
    """Compute the epsilon of repeated, sampled Gaussian noise."""
    with exit_codes():
        if not (0 < delta < 1 and math.isfinite(rate + noise)):
            raise InputError("--delta must lie between 0 and 1, and --rate and --noise be finite.")
        spent = accounting.epsilon(rate, noise, steps, delta, "pld" if tight else "rdp")
    if as_json:
        print(json.dumps({"epsilon": spent if math.isfinite(spent) else None}))
    else:
        print(f"epsilon {spent:.6g} at delta {delta:g}")


@app.command("list")
def list_names(
    name: Annotated[str | None, typer.Argument(help="Show this one's options.")] = None,
) -> None:
    """List scenarios, strategies, models, data sets and attacks."""
    from fedsim.cli.listing import show

    with exit_codes():
        show(name)


def _print_result(result: "fedsim.Result") -> None:
    print_summary(result.summary, result.folder)


app.add_typer(deploying.app, name="deploy")
for _command in (workloads.construct, workloads.explain, workloads.sample):
    app.command()(_command)
for _entry in sorted(entry_points(group="fedsim.commands"), key=lambda entry: entry.name):
    app.command(_entry.name)(_entry.load())


def main() -> None:
    gc.set_threshold(200_000)  # importing PyTorch makes a million objects, and no garbage
    atexit.register(gc.freeze)  # nor need they be searched on the way out
    app(prog_name="fedsim")
