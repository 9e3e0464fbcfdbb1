"""The start-up summary and the progress of a run, on standard error."""

import sys
from typing import Any, Self

from rich.console import Console

from fedsim.core.columns import aligned
from fedsim.core.errors import abridge
from fedsim.core.named_sets import named_scores
from fedsim.core.progress import Bar

_HELD_OUT = ("test", "validation", "train")
_SHOWN = ("loss", "perplexity", "accuracy", "rmse")
_MOST_NAMED_SCORES = 6
_PERSONAL = [f"personal_{name}{of}" for name in ("accuracy", "rmse") for of in ("", "_worst_tenth")]


def device_table(devices: dict[str, dict[str, float]]) -> list[list[str]]:
    """A heading and a row for each device, from a deployed run's summary."""

    def figure(value: float | None) -> str:
        return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4g}"

    names = list(dict.fromkeys(name for own in devices.values() for name in own))
    rows = [[device, *(figure(own.get(n)) for n in names)] for device, own in devices.items()]
    return [["device", *(name.replace("_", " ") for name in names)], *rows]


def headline_metrics(row: dict[str, Any]) -> dict[str, str]:
    """The loss and accuracy on the best data that the row was evaluated on."""
    split = next((s for s in _HELD_OUT if f"{s}_loss" in row), "local")
    personal = {key.replace("_", " "): row[key] for key in _PERSONAL if key in row}
    values = {f"{split} {name}": row.get(f"{split}_{name}") for name in _SHOWN}
    others = [key for key in row if key.startswith(f"{split}_") and split != "local"]
    values |= {key.replace("_", " "): row[key] for key in others if key != f"{split}_gap"}
    values |= {key.replace("_", " "): row[key] for key in named_scores(row)[:_MOST_NAMED_SCORES]}
    values |= personal or {"personal loss": row.get("personal_loss")}
    values["own models"] = row.get(f"own_{split}_accuracy")
    values["consensus distance"] = row.get("consensus_distance")
    is_secret = row.get("secret_noise")
    values["epsilon" if is_secret else "epsilon (seeded, so not private)"] = row.get("epsilon")
    values["relative entropy"] = row.get("risk_relative_entropy")
    return {label: f"{value:#.4g}" for label, value in values.items() if value is not None}


def model_figures(summary: dict[str, Any]) -> dict[str, str]:
    figures = summary.get("model", {})
    return {name.replace("_", " "): _in_words(value) for name, value in figures.items()}


def _in_words(figure: object) -> str:
    if isinstance(figure, dict):
        return abridge(figure, 10)
    return f"{figure:,}" if isinstance(figure, int) else f"{figure or 0:,.4g}"


def scores_in_a_line(row: dict[str, Any]) -> str:
    return "  ".join(f"{label} {value}" for label, value in headline_metrics(row).items())


class Display:
    """A live bar in a terminal or notebook, and a plain line a round elsewhere."""

    def __init__(self, rounds: int, quiet: bool) -> None:
        self._rounds, self._quiet = rounds, quiet
        self._bar = None if quiet else Bar.of("round", rounds)
        self._evaluated = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    @staticmethod
    def show(overview: dict[str, str], quiet: bool) -> None:
        Console(stderr=True, quiet=quiet, soft_wrap=True).out(
            aligned(overview.items()), highlight=False
        )

    def begin(self, overview: dict[str, str]) -> None:
        self.show(overview, self._quiet)
        if self._bar is not None:
            self._bar.update(0)

    def advance(self, row: dict[str, Any], before: dict[str, float] | None = None) -> None:
        """`before` holds late metrics of the round before."""
        if self._quiet:
            return
        text = scores_in_a_line(row) + (
            f"  (before it: {scores_in_a_line(before)})" if before else ""
        )
        if self._bar is None:
            line = f"round {row['round']}/{self._rounds}  {text}"
            line += f"  {row['seconds']:.3f} s" if "seconds" in row else ""
            print(line, file=sys.stderr, flush=True)  # rich takes longer than a small round
            return
        if any(f"{split}_loss" in row for split in (*_HELD_OUT, "personal")):
            self._evaluated = text
        self._bar.update(row["round"], self._evaluated or text)
