"""`fedsim sweep`."""

import sys
from pathlib import Path
from typing import Any

from fedsim.cli.common import print_table
from fedsim.errors import RunError, abridge
from fedsim.sweeps import comparison
from fedsim.sweeps.running import Sweep


def sweep_and_compare(
    scenario: str, overrides: dict[str, Any], grid: dict[str, list[Any]], out: Path | None
) -> None:
    sweep = Sweep.plan(scenario, overrides, grid, out)
    runs, settings = sweep.run(), sweep.base.sweep
    rows = comparison.table(settings, runs)
    print_table(rows)
    if unknown := [metric for metric in settings.metrics if metric not in rows[0]]:
        print(f"No run logged {abridge(unknown)}, which sweep.metrics names.", file=sys.stderr)
    picture = sweep.folder / "comparison.png"
    if comparison.draw(settings, runs, sweep.base.name, picture):
        print(f"\npicture  {picture}")
    if failed := [run.cell.folder_name for run in runs if run.status == "failed"]:
        raise RunError(f"These runs failed: {abridge(failed)}. Run the sweep again to retry them.")
