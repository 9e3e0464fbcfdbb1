"""`fedsim sweep` and `fedsim report`."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedsim.cli.common import Overrides, parse_overrides, print_table, quick_imports
from fedsim.core.errors import RunError, abridge
from fedsim.core.storage.folders import reading
from fedsim.experiments.scenario.draft import parse_grid

if TYPE_CHECKING:
    from fedsim.experiments.sweeps.index import Entry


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
) -> None:
    """Run a scenario with several settings and compare them.

    Run again, it does only what is missing. runtime.workers sets how many run at a time.
    """
    with quick_imports():
        from fedsim.experiments.reports import charts, summary
        from fedsim.experiments.reports.study import Study
        from fedsim.experiments.run_folder import FINISHED
        from fedsim.experiments.sweeps.sweep import Sweep

    changes = parse_overrides(overrides) | ({} if seeds is None else {"sweep.seeds": seeds})
    for part, grids in (("over", over), ("tune", tune)):
        changes |= {f"sweep.{part}.{k}": values for k, values in map(parse_grid, grids or [])}
    with Sweep.planned(scenario, changes, out) as planned:
        cells = planned.run().cells
    study = Study.read(planned.folder)
    print_table(summary.as_lines(study))
    if unknown := [m for m in study.settings.metrics if m not in study.metrics]:
        print(f"No run logged {abridge(unknown)}, which sweep.metrics names.", file=sys.stderr)
    if charts.draw_comparison(study, picture := planned.folder / "comparison.png"):
        print(f"\npicture  {picture}\nFor more: fedsim report {shlex.quote(str(planned.folder))}")
    failed = {r.folder.name for r in study.runs if r.status not in FINISHED}
    if failed:
        raise RunError(_failures([cell for cell in cells if cell.folder in failed], len(cells)))


def _failures(failed: list["Entry"], runs: int) -> str:
    lines = [f"{len(failed)} of the {runs} runs failed."]
    for is_refused, heading in (
        (True, "These were refused, and will be until the cause is fixed:"),
        (False, "Run the sweep again to retry these:"),
    ):
        causes = {c.error: c.folder for c in reversed(failed) if bool(c.refused) == is_refused}
        if causes:
            lines += [heading, *[f"  {name}: {cause}" for cause, name in causes.items()][:5]]
    return "\n".join(lines)


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run's or a sweep's folder.")],
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="The main metric, such as test_loss.")
    ] = None,
    target: Annotated[
        float | None, typer.Option(metavar="VALUE", help="Count the rounds to this value of it.")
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
        from fedsim.experiments.reports import summary
        from fedsim.experiments.reports.page import write_report
        from fedsim.experiments.reports.study import Study

    with reading(folder):
        study = Study.read(folder, metric, target)
        written = write_report(study, out or folder, attack or [])
    print_table(summary.as_lines(study))
    print()
    print_table([[what, str(path)] for what, path in written.items()])
