"""`fedsim game`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from fedsim.cli.common import Overrides, TrustCode, parse_overrides, print_table
from fedsim.core.errors import InputError
from fedsim.core.figures import require_new_picture


def game(
    source: Annotated[
        str, typer.Argument(metavar="CLIENTS.csv", help="A table of clients, or a scenario.")
    ],
    reward: Annotated[
        str | None,
        typer.Option(
            metavar="X",
            help="A reward factor, or activation, below-jump, jump, above-jump or saturation.",
        ),
    ] = None,
    target_effort: Annotated[
        float | None, typer.Option(metavar="S", help="Find the least reward for this mean effort.")
    ] = None,
    budget: Annotated[
        float | None, typer.Option(metavar="B", help="Find the most effort for this total payment.")
    ] = None,
    sweeps: Annotated[
        int, typer.Option(metavar="N", min=0, help="Also trace best-response dynamics this long.")
    ] = 0,
    round: Annotated[
        int, typer.Option(metavar="R", min=1, help="If the game varies by round.")
    ] = 1,
    picture: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Draw effort and payment, as PNG, PDF or SVG."),
    ] = None,
    decimal: Annotated[
        str | None, typer.Option(metavar="MARK", help="The table's decimal mark.")
    ] = None,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    trust_code: TrustCode = False,
) -> None:
    """Solve the incentive game: thresholds, efforts and payments."""
    from . import rewards, summary

    if sum(choice is not None for choice in (reward, target_effort, budget)) > 1:
        raise InputError("--reward, --target-effort and --budget each set the reward. Give one.")
    if picture is not None:
        require_new_picture(picture, "--picture")
    loaded, offer, names = summary.load_game(
        source, parse_overrides(overrides), round, decimal, trust_code
    )
    if reward is not None:
        offer = _number_or_name(reward)
    elif target_effort is not None:
        offer = rewards.least_reward_for(loaded, target_effort)
    elif budget is not None:
        offer = rewards.best_reward_within(loaded, budget)
    found = loaded.solve(rewards.reward_factor(loaded, offer))
    report = summary.summarise(loaded, found, names)
    if sweeps:
        report["trace"] = loaded.best_response_dynamics(found.reward, sweeps=sweeps)[1]
    if picture is not None:
        from .picture import draw_game

        draw_game(loaded, found, f"{Path(source).name}: {len(loaded):,} clients", picture)
    if as_json:
        print(json.dumps(report))
        return
    summary.print_summary(loaded, report)
    if sweeps:
        rows = [
            [str(n), *(f"{v:.7g}" for v in row.values())] for n, row in enumerate(report["trace"])
        ]
        print()
        print_table([["sweep", "potential", "Nash gap", "mean effort"], *rows])


def _number_or_name(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text
