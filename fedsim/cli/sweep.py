"""`fedsim sweep` and `fedsim report`."""

import re
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedsim.cli.common import Overrides, TrustCode, parse_overrides, print_table, quick_imports
from fedsim.core.errors import InputError, abridge
from fedsim.core.storage.folders import reading
from fedsim.experiments.scenario.draft import parse_grid

if TYPE_CHECKING:
    from fedsim.experiments.reports.study import Study


def _grid_option(help: str) -> Any:
    return typer.Option(metavar="KEY=A,B,C", help=f"{help} May be repeated.")


def sweep(
    scenario: Annotated[str, typer.Argument(help="A TOML file or a bundled name.")],
    over: Annotated[list[str] | None, _grid_option("Values to compare for a key.")] = None,
    tune: Annotated[list[str] | None, _grid_option("Values to choose from by validation.")] = None,
    seeds: Annotated[int | None, typer.Option(metavar="N", help="How many seeds.")] = None,
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder. Default: runs/SCENARIO.")
    ] = None,
    trust_code: TrustCode = False,
) -> None:
    """Run a scenario with several settings and compare them.

    Run again, it does only what is missing. runtime.workers sets how many run at a time.
    """
    with quick_imports():
        from fedsim.experiments.reports import charts, summary
        from fedsim.experiments.reports.study import Study
        from fedsim.experiments.runs.trust import Consent
        from fedsim.experiments.sweeps.sweep import Sweep

    changes = parse_overrides(overrides) | ({} if seeds is None else {"sweep.seeds": seeds})
    for part, grids in (("over", over), ("tune", tune)):
        changes |= {f"sweep.{part}.{k}": values for k, values in map(parse_grid, grids or [])}
    with Sweep.planned(scenario, changes, out, consent=Consent(trust_code)) as planned:
        index = planned.run()
    study = Study.read(planned.folder)
    print(summary.details_table(study).as_text())
    if unknown := [m for m in study.settings.metrics if m not in study.metrics]:
        print(f"No run logged {abridge(unknown)}, which sweep.metrics names.", file=sys.stderr)
    _print_cautions(study)
    if charts.draw_comparison(study, picture := planned.folder / "comparison.png"):
        print(f"\npicture  {picture}\nFor more: fedsim report {shlex.quote(str(planned.folder))}")
    index.require_no_failures(planned.folder)


def _print_cautions(study: "Study") -> None:
    from fedsim.experiments.reports.cautions import cautions

    for caution in cautions(study):
        print(caution, file=sys.stderr)


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run's or a sweep's folder.")],
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="The main metric, such as test_loss.")
    ] = None,
    better: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=higher|lower",
            help="Which way a metric of your own is better. May be repeated.",
        ),
    ] = None,
    target: Annotated[
        float | None, typer.Option(metavar="VALUE", help="Count the rounds to this value of it.")
    ] = None,
    at: Annotated[
        str | None,
        typer.Option(
            metavar="last|best|last-N",
            help="Score a run at its last round, at its best on the validation samples, or as the "
            "mean of its last N evaluations.",
        ),
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="ROW", help="Give paired differences to this row.")
    ] = None,
    columns: Annotated[
        str | None, typer.Option(metavar="KEY", help="The key whose values are the columns.")
    ] = None,
    label: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=TEXT",
            help="Print TEXT for a method, value, key or metric. May be repeated.",
        ),
    ] = None,
    order: Annotated[
        str | None, typer.Option(metavar="A,B,C", help="Methods and values to put first.")
    ] = None,
    decimals: Annotated[
        int | None, typer.Option(metavar="N", help="In table.tex. Default: by the seeds' spread.")
    ] = None,
    size: Annotated[
        str | None, typer.Option(metavar="WxH", help="A figure's inches, such as 3.3x2.4.")
    ] = None,
    attack: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", help="An attack folder that is neither in DIR nor beside it."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to write. Default: in DIR.")
    ] = None,
) -> None:
    """Write a page, figures and tables for a run or a sweep. It runs none of the run's code."""
    with quick_imports():
        from fedsim.experiments.reports import paper, summary
        from fedsim.experiments.reports.options import ReportOptions
        from fedsim.experiments.reports.page import write_report
        from fedsim.experiments.reports.study import Study

    options = ReportOptions(
        metric=metric,
        better=dict(map(_parse_direction, better or [])),
        target=target,
        at=at,
        baseline=baseline,
        columns=columns,
        labels=dict(map(_parse_label, label or [])),
        order=[name.strip() for name in re.findall(r"(?:\[[^]]*]|[^,])+", order or "")],
        decimals=decimals,
        size=None if size is None else _parse_size(size),
    )
    with reading(folder):
        study = Study.read(folder, options)
        written = write_report(study, out or folder, attack or [])
    for table in filter(None, [summary.details_table(study), paper.differences_table(study)]):
        print(table.as_text(), end="\n\n")
    print_table([[what, str(path)] for what, path in written.items()])
    _print_cautions(study)


def _parse_label(text: str) -> tuple[str, str]:
    name, _, label = (part.strip() for part in text.partition("="))
    if not (name and label):
        raise InputError(f"--label {text}: expected NAME=TEXT, for example --label fedavg=FedAvg")
    return name, label


def _parse_direction(text: str) -> tuple[str, str]:
    name, _, direction = (part.strip() for part in text.partition("="))
    return name, direction


def _parse_size(text: str) -> tuple[float, float]:
    try:
        width, height = map(float, text.lower().split("x"))
    except ValueError as error:
        raise InputError(f"--size {text}: expected inches, for example --size 3.3x2.4") from error
    return width, height
