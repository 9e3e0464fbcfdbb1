"""A sweep's cells on a Ray cluster, whose machines need neither the data nor a shared disk."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from fedsim.core import user_files
from fedsim.core.storage.atomic import atomic_folder
from fedsim.core.storage.disk_space import scratch_folder
from fedsim.experiments.run_folder import RunFolder
from fedsim.experiments.runs.experiment import Experiment
from fedsim.experiments.runs.lifecycle import run_prepared
from fedsim.experiments.runs.relocation import relative_paths
from fedsim.experiments.runs.request import Request, drafted
from fedsim.experiments.runs.signals import Signals
from fedsim.experiments.runs.trust import remember
from fedsim.experiments.scenario.scenario import check_scenario
from fedsim.experiments.sweeps.in_turn import in_turn
from fedsim.experiments.sweeps.jobs import Job, JobOutcome, attempt
from fedsim.runtimes.ray.cluster import connected
from fedsim.runtimes.ray.runtime import RayRuntime
from fedsim.runtimes.shipping import pack
from fedsim.runtimes.superlink.portable import Files, write_files
from fedsim.training.process import training_process


def on_cluster(
    jobs: list[Job], runtime: RayRuntime, cells: int
) -> Iterator[tuple[Job, JobOutcome]]:
    """A cell comes back whole or not at all, so one that has begun is finished here."""
    runtime.check()
    with connected(runtime.address, runtime.workers) as cluster:
        from fedsim.runtimes.ray.tasks import as_tasks

        runtime.require_gpu_if_asked(cluster.has_gpus)
        plan = cluster.plan(runtime.workers, cells, runtime.wants_gpu)
        local_outcomes: list[tuple[Job, JobOutcome]] = []

        def payloads() -> Iterator[tuple[Job, bytes]]:
            for job, outcome in in_turn(jobs, _finish_or_pack):
                if outcome.value is None:
                    local_outcomes.append((job, outcome))
                else:
                    yield job, outcome.value

        for job, result in as_tasks(payloads(), plan):
            stored = attempt(partial(_store, job, result))
            yield job, stored.value or stored
        yield from local_outcomes


def _finish_or_pack(job: Job) -> bytes | None:
    if not job.has_started:
        return _pack(job)
    job.run()
    return None


def _pack(job: Job) -> bytes:
    with (
        user_files.frozen_in(job.snapshot.folder),
        training_process(),
        drafted(job.source, job.request) as draft,
    ):
        scenario = check_scenario(draft, job.request.live)
        # Tensors on this machine's GPU could not be unpacked on one without.
        on_cpu = replace(scenario, runtime=scenario.runtime.model_copy(update={"device": "cpu"}))
        experiment = job.prepare(on_cpu, Experiment.prepare)
        scenario = replace(experiment.scenario, runtime=scenario.runtime)
        checksums = job.request.object_checksums
        return pack(partial(_run, replace(experiment, scenario=scenario), checksums))


def _run(experiment: Experiment, object_checksums: dict[str, str]) -> tuple[JobOutcome, Files]:
    with scratch_folder() as out, training_process():
        request = Request(quiet=True, curves=False, object_checksums=object_checksums)
        outcome = attempt(lambda: run_prepared(experiment, out, request, Signals()))
        files = (path for path in out.rglob("[!.]*") if path.is_file() and not path.is_symlink())
        contents = {path.relative_to(out).as_posix(): path.read_bytes() for path in files}
        return replace(outcome, value=None), contents


def _store(job: Job, result: Callable[[], tuple[JobOutcome, Files]]) -> JobOutcome:
    outcome, files = result()
    if files:
        with atomic_folder(job.folder) as folder:
            run = RunFolder(folder)
            if run.noise_key.name in files:
                run.noise_key.touch(mode=0o600)  # before it holds the secret
            write_files(folder, files)
            if run.manifest.exists():  # its relative paths started at the worker's folder
                paths = {"relative_paths": relative_paths(run.read_scenario(), job.folder)}
                run.write_json(run.manifest, run.read_json(run.manifest) | paths)
                remember(run.read_scenario(), job.folder)
    return outcome
