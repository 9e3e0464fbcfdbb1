"""`fedsim attack` and `fedsim audit`."""

import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer

from fedsim.cli.common import Overrides, parse_overrides, print_table
from fedsim.core.errors import abridge
from fedsim.experiments.scenario.draft import parse_grid

MethodName = Annotated[str, typer.Option(metavar="NAME", help="See `fedsim list attacks`.")]
Iterations = Annotated[int | None, typer.Option(metavar="N", help="The attack's iterations.")]


def attack(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="DIR", help="A run folder, or a TOML file that describes an update."
        ),
    ],
    round: Annotated[int | None, typer.Option(metavar="R", help="The recorded round.")] = None,
    client: Annotated[int | None, typer.Option(metavar="C", help="The recorded client.")] = None,
    method: MethodName = "auto",
    labels: Annotated[
        str, typer.Option(metavar="known|infer", help="Whether the attacker is told them.")
    ] = "infer",
    iterations: Iterations = None,
    trials: Annotated[int | None, typer.Option(metavar="N", help="Tuning trials, for awa.")] = None,
    options: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Another option of the attack."),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", min=0, help="For the starting points.")] = 0,
    model: Annotated[
        str | None,
        typer.Option(metavar="FILE.py:NAME", help="The run's model, if its file has moved."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The attack folder. Default: in DIR/attacks.")
    ] = None,
) -> None:
    """Reconstruct a client's samples from its recorded update."""
    from . import api

    if trials is not None and method != "awa":
        typer.echo(f"--trials has no effect: it is for awa, and {method} has none.", err=True)
        trials = None
    given = parse_overrides(options) | _without_none(iterations=iterations, trials=trials)
    choices: dict[str, Any] = {"labels": labels, "seed": seed, "model": model, "out": out}
    _print_result(
        api.attack(source, round=round, client=client, method=method, options=given, **choices)
    )


def audit(
    scenario: Annotated[
        str, typer.Argument(help="A TOML file or a bundled name.")
    ] = "audit-digits",
    noise: Annotated[
        str | None, typer.Option(metavar="A,B,C", help="Noise multipliers. Default: 0 to 1.")
    ] = None,
    method: MethodName = "auto",
    iterations: Iterations = None,
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder. Default: runs/SCENARIO-audit.")
    ] = None,
) -> None:
    """Measure accuracy, epsilon and attacks over levels of noise."""
    from .audit import run_audit
    from .threat import NO_PROOF

    levels = None if noise is None else parse_grid(f"noise={noise}")[1]
    options = _without_none(iterations=iterations)
    rows, folder = run_audit(scenario, parse_overrides(overrides), levels, out, method, options)
    names = list(dict.fromkeys(name for row in rows for name in row))
    print_table([names, *([f"{row[n]:.4g}" if n in row else "-" for n in names] for row in rows)])
    print(f"\nEpsilon is simulated. {NO_PROOF}\npicture  {folder / 'audit.png'}")


def _without_none(**values: int | None) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _print_result(result: dict[str, Any]) -> None:
    print(textwrap.fill(result["threat_model"], 100), end="\n\n")
    blind = result.get("blind_guess", {})
    scores = ("psnr", "ssim", "mse", "label_accuracy", "word_precision", "word_recall")
    rows = [
        [name.replace("_", " "), *(f"{s[name]:.4g}" if name in s else "" for s in (result, blind))]
        for name in scores
        if name in result
    ]
    if rows:
        print_table([["", result["method"], "blind guess" if blind else ""], *rows])
    else:
        print("Not scored: the truth was not recorded.")
    if "label_counts" in result:
        counts = (f"{n} of '{label}'" for label, n in result["label_counts"].items())
        print(f"\nlabels  {abridge(counts, 12)}")
    if "words" in result:
        label, found = ("words", "text") if "text" in result else ("token ids", "words")
        print(f"\n{label}  {abridge(result[found], 20)}")
    print(f"folder  {result['folder']}\n", *result["caveats"], sep="\n")
