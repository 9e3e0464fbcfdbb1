"""An audit: train a scenario at several levels of noise, and attack each run."""

from pathlib import Path
from typing import Any

from fedsim.core.errors import RunError
from fedsim.core.storage.atomic import write_atomically
from fedsim.data.tables.writer import to_csv
from fedsim.experiments.run_folder import FINISHED, RunFolder
from fedsim.experiments.runs.stored_run import open_run
from fedsim.experiments.runs.trust import Consent
from fedsim.experiments.scenario.draft import Draft
from fedsim.experiments.sweeps.sweep import Sweep

from ..api import choose_method
from .findings import findings
from .level import Level, measure
from .page import write_page
from .picture import draw_audit

_NOISE = "privacy.noise_multiplier"
_DEFAULT_LEVELS = [0, 0.003, 0.01, 0.1, 1]
_DEFAULT_CLIENTS = 3


def run_audit(
    scenario: str,
    overrides: dict[str, Any],
    noises: list[Any] | None,
    out: Path | None,
    method: str,
    options: dict[str, Any],
    consent: Consent,
) -> tuple[list[Level], Path]:
    """Return the levels, and the folder. A rerun does only what is missing."""
    options = choose_method(method, options).model_dump()
    draft = Draft.read(scenario)
    for key, value in overrides.items():
        draft.override(key, value)
    out = out or Path("runs", f"{draft.name}-audit")
    forced: dict[str, Any] = {
        "sweep": None,
        "privacy.epsilon": None,
        _NOISE: 0,
        f"sweep.over.{_NOISE}": noises or _DEFAULT_LEVELS,
        **_recording(draft.values.get("record", {}), out),
    }
    forced |= (
        {} if "noise_at" in draft.values.get("privacy", {}) else {"privacy.noise_at": "client"}
    )
    with Sweep.planned(scenario, overrides | forced, out, consent=consent) as sweep:
        cells = sweep.run().cells
    for cell in cells:
        if RunFolder(out / cell.folder).status() not in FINISHED:
            raise RunError(f"The run {cell.folder} failed. {cell.error}")
        open_run(out / cell.folder, consent).model_scenario({})  # it may be somebody else's
    device = "cpu" if draft.values.get("runtime", {}).get("device") == "cpu" else "auto"
    levels = [
        measure(RunFolder(out / cell.folder), cell.point[_NOISE], method, options, device)
        for cell in cells
    ]
    write_atomically(out / "audit.csv", to_csv(level.figures for level in levels))
    updates = (row for level in levels for row in level.update_rows())
    write_atomically(out / "audit-updates.csv", to_csv(updates))
    title = f"{sweep.base.name}: {levels[0].defence}, attacked by {method}"
    draw_audit(levels, title, out / "audit.png")
    write_page(sweep.base.name, levels, findings(levels), out)
    return levels, out


def _recording(record: dict[str, Any], out: Path) -> dict[str, Any]:
    """Unless the scenario says otherwise: a few clients, as they first and last take part."""
    forced: dict[str, Any] = {"record.truth": True}
    if "rounds" in record:
        return forced
    runs = (RunFolder(path.parent) for path in out.glob("*/run.json"))
    if any("last" not in run.read_scenario().get("record", {}) for run in runs):
        # The folder is an earlier release's audit, whose runs stand as they were recorded.
        return forced | ({} if "clients" in record else {"record.clients": [0]})
    forced |= {} if "last" in record else {"record.last": True}
    is_chosen = {"clients", "most_clients"} & set(record)
    return forced | ({} if is_chosen else {"record.most_clients": _DEFAULT_CLIENTS})
