"""An audit: train a scenario at several levels of noise, and attack each run."""

from pathlib import Path
from typing import Any

from fedsim.core.errors import RunError
from fedsim.core.storage.atomic import write_atomically
from fedsim.data.tables.writer import to_csv
from fedsim.experiments.run_folder import FINISHED, RunFolder
from fedsim.experiments.runs.stored_run import open_run
from fedsim.experiments.runs.trust import NO_CONSENT, Consent
from fedsim.experiments.scenario.draft import Draft
from fedsim.experiments.sweeps.sweep import Sweep
from fedsim.federation.stages.recording.settings import evenly_spaced

from ..api import choose_method
from .findings import findings
from .level import Level
from .measurement import Measurement
from .page import write_page
from .picture import draw_audit, draw_examples

_NOISE = "privacy.noise_multiplier"
_DEFAULT_LEVELS = [0, 0.003, 0.01, 0.1, 1]
_DEFAULT_CLIENTS, _DEFAULT_ROUNDS = 3, 20


def run_audit(
    scenario: str,
    overrides: dict[str, Any],
    noises: list[Any] | None,
    out: Path | None,
    method: str,
    options: dict[str, Any],
    consent: Consent = NO_CONSENT,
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
        **_recording(draft, out),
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
        Measurement(
            RunFolder(out / cell.folder), cell.point[_NOISE], method, options, device
        ).level()
        for cell in cells
    ]
    write_atomically(out / "audit.csv", to_csv(level.figures for level in levels))
    updates = (row for level in levels for row in level.update_rows())
    write_atomically(out / "audit-updates.csv", to_csv(updates))
    title = f"{sweep.base.name}: {levels[0].defence}, attacked by {method}"
    draw_audit(levels, title, out / "audit.png")
    if any("psnr" in level.figures for level in levels):
        draw_examples(levels, out / "examples.png")
    write_page(sweep.base.name, levels, findings(levels), out)
    return levels, out


def _recording(draft: Draft, out: Path) -> dict[str, Any]:
    """Unless the scenario says otherwise: a few clients, in up to twenty of their rounds."""
    record = draft.values.get("record", {}) | {"truth": True}
    if (begun := next(out.glob("*/run.json"), None)) is not None:
        # The runs that are there stand as they were recorded.
        record = RunFolder(begun.parent).read_scenario().get("record", {}) | record
    elif "rounds" not in record and "last" not in record:
        record.setdefault("participations", _DEFAULT_ROUNDS)
    if draft.values.get("server", {}).get("secure_aggregation"):  # a sum takes the whole cohort
        every = range(1, draft.values.get("rounds", _DEFAULT_ROUNDS) + 1)
        record = {
            "rounds": record.get("rounds") or evenly_spaced(every, _DEFAULT_ROUNDS),
            "truth": True,
        }
    elif not {"rounds", "clients", "most_clients"} & record.keys():
        record["most_clients"] = _DEFAULT_CLIENTS
    return {"record": record}
