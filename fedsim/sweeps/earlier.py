"""Making sure that the runs already in a sweep's folder are those that it would make now."""

from pathlib import Path
from typing import Any

from fedsim.errors import InputError, abridge
from fedsim.options import dotted
from fedsim.runs.experiment import split_data
from fedsim.runs.fingerprints import changed_files
from fedsim.scenario.draft import Draft
from fedsim.scenario.scenario import Scenario, check_scenario
from fedsim.storage.folder import FORMAT, RunFolder
from fedsim.sweeps.jobs import Job

_REMEDY = "Choose another --out, or delete such runs to have them made again."


def format_of(sweep: Path) -> int:
    """That of the runs already there, whose random streams the rest must share."""
    formats = {RunFolder(path.parent).format(): path.parent for path in sweep.glob("*/run.json")}
    if len(formats) > 1:
        raise InputError(
            f"{abridge(formats.values())} were begun by releases of fedsim that draw different "
            f"random numbers. {_REMEDY}"
        )
    return next(iter(formats), FORMAT)


class EarlierRuns:
    def __init__(self) -> None:
        self._data_checked: set[str] = set()

    def require_same(self, job: Job, wanted: Scenario) -> None:
        folder = RunFolder.existing(job.folder)
        stored, manifest = folder.read_scenario(), folder.read_json(folder.manifest)
        changed = _differences(stored, wanted.document)
        if changed and not dotted(stored).keys() & changed:
            # It may be from before some key existed, and then had that key's default.
            filled = check_scenario(Draft(stored, wanted.name, folder.scenario), {})
            changed = _differences(filled.document, wanted.document)
        if changed:
            raise InputError(
                f"{job.folder} holds a run with other settings ({abridge(changed)}), and nothing "
                f"is overwritten. {_REMEDY}"
            )
        # An unfinished run may go on, since the change may be what mends its failure.
        if job.is_done and (files := changed_files(manifest, wanted.document)):
            raise InputError(f"{job.folder} was made before {abridge(files)} changed. {_REMEDY}")
        if (source := repr(wanted.document["data"])) not in self._data_checked:
            self._data_checked.add(source)
            data, owners, _ = split_data(wanted)
            if data.checksum(owners) != manifest.get("data_checksum"):
                raise InputError(f"{job.folder} was made before the data changed. {_REMEDY}")


def _differences(stored: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    old, new = dotted(stored), dotted(wanted)
    keys = (key for key in old | new if not key.startswith("runtime."))
    return [key for key in keys if old.get(key) != new.get(key)]
