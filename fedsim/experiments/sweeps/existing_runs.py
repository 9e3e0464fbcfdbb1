"""Checks that the runs already in a sweep's folder are those that it would make now."""

import copy
import logging
from functools import partial
from pathlib import Path
from typing import Any

from fedsim.core.errors import InputError, abridge
from fedsim.core.options import dotted
from fedsim.core.storage.folders import locked, unused_path
from fedsim.experiments.runs.fingerprints import Fingerprints, describe_object, named_paths
from fedsim.experiments.runs.stored_run import open_run
from fedsim.experiments.scenario.draft import Draft
from fedsim.experiments.scenario.scenario import Scenario, check_scenario
from fedsim.experiments.sweeps.jobs import Job
from fedsim.experiments.sweeps.snapshot import data_checksum, split_of

logger = logging.getLogger(__name__)

_REMEDY = "Choose another --out, or delete such runs to have them made again."


class ExistingRuns:
    def __init__(self) -> None:
        self._data_checksums: dict[str, str] = {}
        self._outdated: dict[Path, list[str]] = {}
        self._earlier_defaults: dict[str, set[str]] = {}
        """By strategy, the keys for which its runs have an earlier release's default."""

    def require_comparable(self, job: Job, wanted: Scenario) -> None:
        """For a new run, which would get today's defaults beside runs that have earlier ones."""
        keys = self._earlier_defaults.get(wanted.document["strategy"]["name"], set())
        # The seed of the noise changes its values, and not its distribution.
        if differing := sorted(keys - {"privacy.noise_seed"}):
            raise InputError(
                f"{job.folder.parent} holds runs of an earlier release, with another default for "
                f"{abridge(differing)} than {job.folder.name} would get. Choose another --out, or "
                "set that yourself."
            )

    def require_same(self, job: Job, wanted: Scenario) -> None:
        run = open_run(job.folder)
        folder, manifest, stored = run.folder, run.manifest, copy.deepcopy(run.document)
        for key, value in run.earlier_defaults.items():
            section, option = key.split(".")
            if stored[section].setdefault(option, value) == value and key not in dotted(
                wanted.document
            ):
                del stored[section][option]
                self._earlier_defaults.setdefault(stored["strategy"]["name"], set()).add(key)
        changed = _differences(stored, wanted.document, manifest)
        if changed and not dotted(stored).keys() & changed:
            # It may be from before some key existed, and then had that key's default.
            draft = Draft(copy.deepcopy(stored), wanted.name, folder.scenario)
            for key, value in job.continuation.items():  # never load the folder's own code
                draft.override(key, value)
            filled = check_scenario(draft, job.request.live).document
            changed = _differences(filled, wanted.document, manifest)
        if changed:
            raise InputError(
                f"{job.folder} holds a run with other settings ({abridge(changed)}), and nothing "
                f"is overwritten. {_REMEDY}"
            )
        with folder.reading():
            checksums = job.request.object_checksums
            now = Fingerprints.of(wanted.document).with_objects(checksums, wanted.document)
            files = now.changed_since(manifest, wanted.document)
            files += [file for change in manifest.get("changes", []) for file in change["files"]]
            if now.start_checksum not in (None, manifest.get("start_checksum")):
                files.append("the model in model.start_from")
            unknown = [
                describe_object(k) for k in now.objects if k not in manifest.get("objects", {})
            ]
        if unknown and not files and job.is_done:
            raise InputError(
                f"{job.folder} does not record enough to tell whether {abridge(unknown)} is the "
                f"one that it was made with. `fedsim.report` still reads it. {_REMEDY}"
            )
        files = files or unknown
        if files and job.is_done:
            raise InputError(f"{job.folder} was made before {abridge(files)} changed. {_REMEDY}")
        if files:  # the change may be what fixes its failure
            self._outdated[job.folder] = files
            return
        if not run.began_with(wanted, partial(self._data_checksum, job, wanted)):
            raise InputError(f"{job.folder} was made before the data changed. {_REMEDY}")

    def _data_checksum(self, job: Job, wanted: Scenario) -> str:
        split = repr([split_of(wanted.document), id(job.request.live.get("data"))])
        if split not in self._data_checksums:
            self._data_checksums[split] = data_checksum(wanted)
            job.snapshot.record_data(wanted.document, self._data_checksums[split])
        return self._data_checksums[split]

    def archive_outdated(self) -> None:
        """Move aside each unfinished run whose files have changed, so that it starts again."""
        for folder, files in self._outdated.items():
            aside = folder.parent / "superseded"
            aside.mkdir(exist_ok=True)
            with locked(folder):
                place = folder.rename(unused_path(aside / folder.name))
            logger.warning(
                "%s begins again, since %s changed. What it had done is in %s.",
                *(folder.name, abridge(files), place),
            )


def _differences(
    stored: dict[str, Any], wanted: dict[str, Any], manifest: dict[str, Any]
) -> list[str]:
    """Where a checksum will be compared, the folder that holds the file does not count."""
    old, new = dotted(stored), dotted(wanted)
    for key in named_paths(stored).keys() & named_paths(wanted).keys():
        if key.startswith("data.") or key in manifest.get("file_checksums", {}):
            old[key], new[key] = Path(old[key]).name, Path(new[key]).name
    keys = (key for key in old | new if not key.startswith("runtime."))
    return [key for key in keys if old.get(key) != new.get(key)]
