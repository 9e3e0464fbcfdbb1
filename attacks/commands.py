"""`fedsim attack`."""

import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from fedsim.cli.common import AcceptChanges, TrustCode, parse_overrides, print_table
from fedsim.core.errors import abridge

_SHOWN_TEXTS = 10

MethodName = Annotated[str, typer.Option(metavar="NAME", help="See `fedsim list attacks`.")]
Iterations = Annotated[int | None, typer.Option(metavar="N", help="The attack's iterations.")]
CohortSum = Annotated[
    bool, typer.Option("--sum", help="Take the sum of a round's updates, not one by one.")
]
Rounds = Annotated[
    str | None, typer.Option(metavar="1-20|all", help="Combine a client's updates of these rounds.")
]
ResultFolder = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The folder. Default: in DIR/attacks.")
]
Device = Annotated[
    str, typer.Option(metavar="auto|cpu|cuda", help="Where to compute. auto prefers CUDA.")
]
MovedModel = Annotated[
    str | None, typer.Option(metavar="FILE.py:NAME", help="The run's model, if its file has moved.")
]


def attack(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="DIR", help="A run folder, or a TOML file that describes an update."
        ),
    ],
    round: Annotated[int | None, typer.Option(metavar="R", help="The recorded round.")] = None,
    rounds: Rounds = None,
    client: Annotated[int | None, typer.Option(metavar="C", help="The recorded client.")] = None,
    cohort_sum: CohortSum = False,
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
    model: MovedModel = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The attack folder. Default: in DIR/attacks.")
    ] = None,
    device: Device = "auto",
    trust_code: TrustCode = False,
    accept_changes: AcceptChanges = False,
) -> None:
    """Reconstruct a client's samples from its recorded update."""
    from . import api

    if trials is not None and method != "awa":
        typer.echo(f"--trials has no effect: it is for awa, and {method} has none.", err=True)
        trials = None
    given = parse_overrides(options) | without_none(iterations=iterations, trials=trials)
    choices: dict[str, Any] = {"labels": labels, "seed": seed, "model": model, "out": out}
    choices |= {
        "rounds": rounds,
        "cohort_sum": cohort_sum,
        "device": device,
        "trust_code": trust_code,
        "accept_changes": accept_changes,
    }
    _print_result(
        api.attack(source, round=round, client=client, method=method, options=given, **choices)
    )


def without_none(**values: int | None) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def print_paragraphs(*paragraphs: str) -> None:
    for paragraph in paragraphs:
        print(textwrap.fill(paragraph, 100), end="\n\n")


def _print_result(result: Mapping[str, Any]) -> None:
    from fedsim.experiments.reports.attack_results import column_rows, score_rows

    print_paragraphs(" ".join(result["findings"] + result["unmodelled"]), result["threat_model"])
    for header, rows in (
        (["", result["method"], "blind guess"], score_rows(result)),
        (["column", "", result["method"], "blind guess"], column_rows(result)),
    ):
        if rows:
            print_table([header, *rows])
            print()
    print_table(list(_details(result)))
    print("", *(text for text in result["caveats"] if text not in result["unmodelled"]), sep="\n")


def _details(result: Mapping[str, Any]) -> Iterator[list[str]]:
    if each := sorted(result.get("each_sample", []), key=lambda scores: scores["mse"]):
        name, form = ("psnr", ".1f") if "psnr" in result else ("mse", ".2g")
        exact = [f"{result['exact']} exact"] if result.get("exact") else []
        others = [format(scores[name], form) for scores in each if not scores.get("exact")]
        yield [f"each {name}", abridge(exact + others, 14)]
    if "label_counts" in result:
        counts = (f"{n} of '{label}'" for label, n in result["label_counts"].items())
        yield ["labels", abridge(counts, 12)]
    if "words" in result:
        label, found = ("words", "text") if "text" in result else ("token ids", "words")
        yield [label, abridge(map(repr, result[found]), 20)]
    if "ordered_words" in result:
        ordered = result.get("ordered_text") or " ".join(map(str, result["ordered_words"]))
        yield ["in order", textwrap.shorten(ordered, 400)]
    for text in result.get("texts", [])[:_SHOWN_TEXTS]:
        yield ["text", repr(textwrap.shorten(text, 200))]
    if "approach" in result:
        yield ["approach", result["approach"]]
    yield ["folder", result["folder"]]
