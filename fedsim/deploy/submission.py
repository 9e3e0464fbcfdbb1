"""Putting a run on the server's queue, and following it."""

import logging
import sys
import time
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import tomli_w

from fedsim.core.errors import InputError, RunError
from fedsim.core.options import dotted
from fedsim.core.storage.atomic import atomic_folder, write_atomically
from fedsim.core.storage.documents import read_document
from fedsim.core.storage.text_files import read_text
from fedsim.core.user_code import without_name
from fedsim.core.user_files import checksum
from fedsim.deploy.server_bundle import ServerBundle, Submission, require_plain_name
from fedsim.experiments.run_folder import RunFolder
from fedsim.experiments.runs.display import Display

if TYPE_CHECKING:
    from fedsim.experiments.runs.trust import Consent

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 120


def submit(
    bundle: ServerBundle,
    source: str | None,
    overrides: dict[str, Any],
    name: str | None,
    start_with: int | None,
) -> Submission:
    from fedsim.deploy import device_experiment
    from fedsim.experiments.runs.request import Request, drafted
    from fedsim.experiments.runs.trust import remember
    from fedsim.experiments.scenario.draft import Draft
    from fedsim.experiments.scenario.scenario import check_scenario
    from fedsim.runtimes.superlink.apps import App
    from fedsim.runtimes.superlink.portable import portable

    runs = bundle.folder / "runs"
    name = name or next(f"run-{n}" for n in count(1) if not (runs / f"run-{n}").exists())
    require_plain_name(name)
    if (runs / name).exists():
        raise InputError(f"The server has a run '{name}' already. Choose another --name.")
    with drafted(source or bundle.scenario, Request(overrides, {}, None, True)) as draft:
        scenario = check_scenario(draft, {})
        # Checked too, since the bundle's release may have had fewer options.
        stored = {"data": read_document(bundle.scenario)["data"]}
        fixed = check_scenario(Draft(stored, "bundle", bundle.scenario), {})
        if portable(scenario.document)[0]["data"] != portable(fixed.document)[0]["data"]:
            raise InputError(
                "data: the section differs from the one that the bundles were made for. Keep that "
                "one, or make new bundles with `fedsim deploy init`."
            )
        devices = len(bundle.devices())
        if (start_with or 0) > devices:
            raise InputError(f"--start-with: the server has {devices} devices. Give at most that.")
        remote = device_experiment.remote_of(bundle, start_with or devices or 1)
        experiment = device_experiment.plan(scenario, remote)
        if start_with is not None:
            device_experiment.require_open_roster(experiment)
        approved = App.read(bundle.app)
        app = App.of(experiment.blueprint, experiment.setup, approved)
    if app != approved:
        logger.warning(
            "This is not the bundles' own app. Each device's owner must approve %s.", app.digest
        )
    with atomic_folder(runs / name) as folder:
        device_experiment.write_scenario(scenario, Submission(folder).scenario)
        if start_with is not None:
            Submission(folder).start_with.write_text(str(start_with))
        Submission(folder).queued.touch()
    submission = Submission(runs / name)
    remember(read_document(submission.scenario), submission.scenario.parent)
    return submission


def requeue(
    submission: Submission, rounds: int | None, server: dict[str, float], consent: "Consent"
) -> None:
    """`server` has new values for keys of that section."""
    if submission.queued.exists():
        if rounds is not None or server:
            raise InputError("This run is still queued. Stop it first, with `fedsim deploy stop`.")
        return
    _require_consent(submission, consent)
    document = read_document(submission.scenario)
    document |= {"rounds": rounds or document["rounds"], "server": document["server"] | server}
    write_atomically(submission.scenario, tomli_w.dumps(document))
    submission.error.unlink(missing_ok=True)
    submission.queued.touch()


def _require_consent(submission: Submission, consent: "Consent") -> None:
    """The server cannot be asked later, so accepted changes go into the manifest now."""
    from fedsim.experiments.runs.changes import refuse_to_resume
    from fedsim.experiments.runs.manifest import with_changes
    from fedsim.experiments.runs.trust import require_trust
    from fedsim.experiments.scenario.draft import Draft

    draft, folder = Draft.read(submission.scenario), RunFolder(submission.folder)
    require_trust(draft.values, draft, consent)
    if not folder.manifest.exists():
        return
    manifest, values = folder.read_json(folder.manifest), dotted(draft.values)
    with folder.reading():
        stored = manifest.get("file_checksums", {})
        files = {key: submission.scenario.parent / without_name(values[key]) for key in stored}
        now = {key: checksum(file) for key, file in files.items() if file.is_file()}
        changed = [values[key] for key in now if now[key] != stored[key]]
    if changed and not consent.accept_changes:
        raise refuse_to_resume(changed)
    if changed:
        manifest = with_changes(manifest, changed, len(folder.read_metrics()))
    if consent.accept_changes:  # only the server can tell whether imported modules have changed
        accepted = {"file_checksums": stored | now, "import_checksums": {}}
        folder.write_json(folder.manifest, manifest | accepted)


class Progress(NamedTuple):
    status: str
    round: int
    """How many it has had."""
    rounds: int
    """How many it is to have."""


def progress(submission: Submission) -> Progress:
    folder = RunFolder(submission.folder)
    status = folder.status() if folder.summary.exists() else "waiting"
    if submission.queued.exists():
        status = "running" if status == "running" else "waiting"
    elif status in ("waiting", "running"):
        status = "failed" if submission.error.exists() else "stopped"
    return Progress(
        status, len(folder.read_metrics()), read_document(submission.scenario)["rounds"]
    )


def follow(bundle: ServerBundle, submission: Submission, said: int) -> dict[str, Any]:
    """Show the run until it ends, and return its summary. `said` bytes of its log are old."""
    folder, (_, shown, rounds) = RunFolder(submission.folder), progress(submission)
    shown, heard = shown if said else 0, time.monotonic()
    with Display(rounds, quiet=False) as display:
        display.begin({"run folder": str(folder.path)})
        while True:
            ended, rows = not submission.queued.exists(), folder.read_metrics()
            said = _relay(submission.log, said)
            # The last row may still get its devices' metrics.
            settled = rows if ended or (rows and "test_loss" in rows[-1]) else rows[:-1]
            for row in settled[shown:]:
                display.advance(row)
            shown = max(shown, len(settled))
            if ended:
                break
            heard = heard if bundle.status() is None else time.monotonic()
            if time.monotonic() - heard > _PATIENCE_SECONDS:
                raise RunError(
                    "The server is not running. The run goes on with `fedsim deploy serve`."
                )
            time.sleep(0.2)
    if submission.error.exists():
        raise RunError(read_text(submission.error))
    if not folder.summary.exists():
        raise RunError("The run was stopped before it began.")
    return folder.read_json(folder.summary)


def _relay(log: Path, said: int) -> int:
    new = log.read_bytes()[said:] if log.exists() else b""
    sys.stderr.write(new.decode(errors="replace"))
    return said + len(new)
