"""The `fedsim` command."""

import atexit
import gc
import json
import logging
import math
import os
import sys
from importlib.metadata import entry_points, version
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import fedsim
from fedsim.cli import deploy, init, model_commands, serving, sweep
from fedsim.cli.common import (
    AcceptChanges,
    NewRunFolder,
    Overrides,
    TrustCode,
    exit_codes,
    parse_overrides,
    print_summary,
    quick_imports,
)
from fedsim.core.errors import InputError

# Typer escapes its help for rich even with markup off, and would print a backslash.
vars(typer.core)["HAS_RICH"] = False


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        with exit_codes():
            return super().invoke(ctx)


app = typer.Typer(
    cls=_Commands,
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

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)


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
    logger.setLevel(logging.INFO)


@app.command()
def run(
    scenario: Annotated[
        str | None,
        typer.Argument(help="A TOML file, a bundled name or a Flower app's folder. Default: demo."),
    ] = None,
    overrides: Overrides = None,
    out: NewRunFolder = None,
    stop_after: StopAfter = None,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Check the scenario and show its split; write nothing."),
    ] = False,
    trust_code: TrustCode = False,
) -> None:
    """Train a federation and write its run folder."""
    changes = parse_overrides(overrides)
    with quick_imports():
        from fedsim.experiments import api
    if dry_run:
        from fedsim.cli.dry_run import preview

        preview(scenario, changes, out, trust_code)
    else:
        result = api.run(
            scenario, overrides=changes, out=out, stop_after=stop_after, trust_code=trust_code
        )
        _print_result(result)


@app.command()
def resume(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")],
    overrides: Overrides = None,
    stop_after: StopAfter = None,
    trust_code: TrustCode = False,
    accept_changes: AcceptChanges = False,
) -> None:
    """Continue a run from its last checkpoint.

    --set may change rounds, the runtime, and where the run's files are.
    """
    changes = parse_overrides(overrides)
    result = fedsim.resume(
        folder,
        overrides=changes,
        stop_after=stop_after,
        trust_code=trust_code,
        accept_changes=accept_changes,
    )
    _print_result(result)


app.command()(init.init)
app.command()(sweep.sweep)
app.command()(sweep.report)


@app.command()
def check(
    strategy: Annotated[str, typer.Argument(help="A strategy's name, or file.py:Class.")],
    overrides: Overrides = None,
) -> None:
    """Test a strategy against the contract that all built-in ones keep."""
    from fedsim.cli.check import check_strategy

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
    from fedsim.federation.stages.privacy import accounting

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

    show(name)


def _print_result(result: "fedsim.Result") -> None:
    print_summary(result.summary, result.folder)


app.command()(serving.predict)
app.command()(serving.export)
app.add_typer(deploy.app, name="deploy")
for _command in (model_commands.construct, model_commands.explain, model_commands.sample):
    app.command()(_command)
for _entry in sorted(entry_points(group="fedsim.commands"), key=lambda entry: entry.name):
    app.command(_entry.name)(_entry.load())


def main() -> None:
    atexit.register(gc.freeze)  # or the last collection would search all of PyTorch
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        # PyTorch reads this only once. Huge pages spare a large model's copies most page faults.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    app(prog_name="fedsim")
