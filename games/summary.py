"""The input and the printed summary of `fedsim game`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.cli.common import print_table
from fedsim.core.errors import InputError, abridge

from .client_tables import TERMS, read_clients
from .game import Equilibrium, Game
from .rewards import RECOMMENDED, reward_factor

_LISTED_CLIENTS = 20


def load_game(
    source: str, overrides: dict[str, Any], round: int, decimal: Any, trust_code: bool = False
) -> tuple[Game, float | str, Sequence[int | str]]:
    """The game of a CSV or of a scenario in `round`, its reward and its clients' names."""
    path = Path(source).expanduser()
    if decimal not in (None, ".", ","):
        raise InputError(f"--decimal: give '.' or ',', not '{decimal}'.")
    if path.suffix.lower() == ".toml" or not (path.suffix or path.is_file()):
        game, reward = _from_scenario(source, overrides, round, trust_code)
        return game, reward, range(len(game))
    if overrides:
        raise InputError("--set changes a scenario, and this is a table. Leave it out.")
    tables = read_clients(path, ("samples", *TERMS), decimal, "Give --decimal . or --decimal ,")
    names, columns = tables[(round - 1) % len(tables)]
    return Game(**columns), RECOMMENDED, names


def _from_scenario(
    source: str, overrides: dict[str, Any], round: int, trust_code: bool
) -> tuple[Game, float]:
    from fedsim.data.dataset import load_dataset
    from fedsim.experiments.runs.request import Request, drafted
    from fedsim.experiments.runs.trust import Consent
    from fedsim.experiments.scenario.scenario import check_scenario

    from .incentive import Incentive

    with drafted(source, Request(overrides, quiet=True, consent=Consent(trust_code))) as draft:
        draft.values.setdefault("incentive", {})
        scenario = check_scenario(draft, {})
        data = load_dataset(scenario.data, scenario.wanted_of_data())
        owners, clients = scenario.partition.split(data, scenario.seed)
        incentive = scenario.plugins["incentive"]
        assert isinstance(incentive, Incentive)
        game, found = incentive.plan(
            np.bincount(owners[owners >= 0], minlength=clients), scenario.seed
        ).outcome(round)
    return game, found.reward


def summarise(game: Game, found: Equilibrium, names: Sequence[int | str]) -> dict[str, Any]:
    payoffs = game.payoffs(found.efforts, found.reward)
    return {
        "thresholds": game.thresholds._asdict(),
        "jump_interval": game.jump_interval,
        "recommended_reward": reward_factor(game, RECOMMENDED),
        "reward": found.reward,
        "unique": found.unique,
        "nash_gap": game.nash_gap(found.efforts, found.reward),
        "mean_effort": found.mean_effort,
        "total_payment": float(found.payments.sum()),
        "clients": list(names),
        "efforts": found.efforts.tolist(),
        "payments": found.payments.tolist(),
        "payoffs": payoffs.tolist(),
        "losing_clients": [names[client] for client in np.flatnonzero(payoffs < 0).tolist()],
    }


def print_summary(game: Game, report: dict[str, Any]) -> None:
    interval, losers = report["jump_interval"], report["losing_clients"]
    span = "from {:.6g} to {:.6g}".format(*interval) if interval else ""
    meanings = {
        "activation": "below it everyone gives the least",
        "jump": f"the mean effort jumps {span}" if interval else "here effort rises without a jump",
        "saturation": "above it everyone gives the most",
    }
    several = f"not unique: every mean effort {span} is one, and this is the least"
    print_table(
        [
            *([name, f"{at:.7g}", meanings[name]] for name, at in report["thresholds"].items()),
            ["recommended", f"{report['recommended_reward']:.7g}", "just above the jump"],
            ["", "", ""],
            ["reward factor", f"{report['reward']:.7g}", ""],
            ["mean effort", f"{report['mean_effort']:.7g}", "weighted by data"],
            ["total payment", f"{report['total_payment']:.7g}", "a round"],
            [
                "Nash gap",
                f"{report['nash_gap']:.2g}",
                "a unique equilibrium" if report["unique"] else several,
            ],
            [
                "losing",
                f"{len(losers):,}",
                f"client {abridge(losers)} would do better to stay out" * bool(losers),
            ],
        ]
    )
    columns = game.shares, game.cost, report["efforts"], report["payments"], report["payoffs"]
    rows = [
        [
            str(name),
            *(f"{column[client]:.5g}" for column in columns),
            "loses" * (name in losers),
        ]
        for client, name in enumerate(report["clients"][:_LISTED_CLIENTS])
    ]
    print()
    print_table([["client", "share", "cost", "effort", "payment", "payoff", ""], *rows])
    if len(game) > _LISTED_CLIENTS:
        print(f"and {len(game) - _LISTED_CLIENTS:,} more; --json gives them all")
