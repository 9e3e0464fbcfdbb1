"""`fedsim construct`, `fedsim explain` and `fedsim sample`."""

import csv
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import fedsim
from fedsim.cli.common import NewRunFolder, Overrides, parse_overrides, print_table
from fedsim.core.columns import aligned
from fedsim.core.errors import InputError, abridge
from fedsim.core.figures import require_new_picture
from fedsim.core.storage.folders import unused_path
from fedsim.core.storage.text_files import read_text
from fedsim.data.tables.writer import as_text

Run = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]


class Kind(StrEnum):
    CONTROL = "control"
    TRANSPORT = "transport"
    CLUSTERS = "clusters"
    WIDTH_TWO = "width-2"


_MODELS = {Kind.CLUSTERS: "cluster-classifier", Kind.WIDTH_TWO: "width-2-classifier"}


def construct(
    kind: Annotated[Kind, typer.Argument(metavar="KIND", help=", ".join(Kind) + ".")],
    points: Annotated[Path, typer.Argument(metavar="POINTS.csv", help="A row for each point.")],
    to: Annotated[
        Path | None, typer.Option(metavar="GOALS.csv", help="Where the points should go.")
    ] = None,
    target: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN",
            help="The labels, or the goals' coordinates if repeated. Default: the last column.",
        ),
    ] = None,
    width: Annotated[int | None, typer.Option(metavar="P", help="Neurons on a piece.")] = None,
    overrides: Overrides = None,
    out: NewRunFolder = None,
) -> None:
    """Construct a model that fits a table exactly, with no training.

    control takes each point to its own goal, and transport to the one that an optimal assignment
    gives it. clusters and width-2 classify the points.
    """
    from fedsim.experiments.runs.display import model_figures

    model = {"name": _MODELS.get(kind, "simultaneous-control"), "width": width}
    scenario = {"rounds": 0, "data": _data(kind, points, to, target), "model": model}
    changes = {"partition.clients": 1} | parse_overrides(overrides)
    result = fedsim.run(scenario, overrides=changes, out=out, quiet=True)
    lines = model_figures(result.summary)
    if (accuracy := result.summary.get("train_accuracy")) is not None:
        lines["accuracy"] = f"{accuracy:.4g}"
    print(aligned([*lines.items(), ("run folder", str(result.folder))]))


def _data(kind: Kind, points: Path, to: Path | None, target: list[str] | None) -> dict[str, Any]:
    if to is None and kind is Kind.TRANSPORT:
        raise InputError("transport goes from one cloud to another. Name the second with --to.")
    if to is None:
        task = "classification" if kind in _MODELS else "regression"
        exactly = {"test_fraction": 0, "standardize": False}
        return {"name": "table", "path": points, "target": target or None, "task": task} | exactly
    if target or kind in _MODELS:
        raise InputError("--to gives control or transport its goals, in place of --target.")
    pairing = "optimal" if kind is Kind.TRANSPORT else "rows"
    return {"name": "point-clouds", "path": points, "to": to, "pairing": pairing}


def explain(
    folder: Run,
    text: Annotated[str | None, typer.Argument(help="The text to classify.")] = None,
    file: Annotated[
        Path | None, typer.Option("--file", metavar="FILE", help="Read the text from here.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.png", help="The picture. Default: a new file in the run folder."
        ),
    ] = None,
) -> None:
    """Show how a trained hardmax transformer reaches its verdict on a text."""
    from fedsim.experiments.runs.stored_run import open_run
    from fedsim.models.adaptation import merged
    from fedsim.models.explanation import Explanation

    if (text is None) == (file is None):
        raise InputError("Give the text in quotes, or name a file with --file.")
    saved = open_run(folder).require_model("hardmax-transformer", "explain")
    picture = out or unused_path(folder / "explanation", ".png")
    require_new_picture(picture, "--out")
    module = merged(saved.module())
    found = Explanation.of(module, saved.spec, read_text(file) if file else text or "")
    found.draw(picture)
    print(f"verdict  {found.verdict}, with probability {found.probability:.3f}")
    print(f"tokens   {len(found.words)}")
    print(f"unused   {abridge(found.unused, 12) or '-'}")
    print(f"picture  {picture}\n")
    rows = [[word, str(layer), vote] for word, layer, vote in found.leading_words()]
    print_table([["leader", "from layer", "alone it means"], *rows])


def sample(
    folder: Run,
    count: Annotated[int, typer.Option(metavar="N", min=1, help="How many points.")] = 1000,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Decides the points.")] = 0,
) -> None:
    """Draw points from a trained flow, and print them as CSV in the data's own units."""
    import torch

    from fedsim.experiments.runs.stored_run import open_run
    from fedsim.models.flow import Density

    with torch.no_grad():
        saved = open_run(folder).require_model("flow", "sample")
        density = saved.module()
        assert isinstance(density, Density)
        points = density.sample(count, torch.Generator().manual_seed(seed))
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(as_text, saved.spec.axes))
    writer.writerows(
        [f"{x:.8g}" for x in row] for row in saved.spec.input_scaling.undo(points).tolist()
    )
