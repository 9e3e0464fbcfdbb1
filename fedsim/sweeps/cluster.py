"""A sweep's cells on a Ray cluster, whose machines need neither the data nor a shared disk."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from fedsim.fleet.portable import Files, write_files
from fedsim.runs.experiment import Experiment
from fedsim.runs.lifecycle import run_prepared
from fedsim.runs.request import Request, drafted
from fedsim.runs.stopping import Signals
from fedsim.runtimes.ray_cluster import connected
from fedsim.runtimes.ray_runtime import RayRuntime
from fedsim.scenario.scenario import check_scenario
from fedsim.storage.atomic import atomic_folder
from fedsim.sweeps.jobs import Ending, Job, attempt
from fedsim.training_process import training_process


def on_cluster(jobs: list[Job], runtime: RayRuntime, cells: int) -> Iterator[tuple[Job, Ending]]:
    """A cell comes back whole or not at all, so one that has begun is finished here."""
    runtime.check()
    with connected(runtime.address, runtime.workers) as cluster:
        from fedsim.runtimes.ray_tasks import as_tasks

        runtime.require_gpu_if_asked(cluster.gpus > 0)
        plan = cluster.plan(runtime.workers, cells, runtime.device != "cpu")
        ended_here: list[tuple[Job, Ending]] = []

        def works() -> Iterator[tuple[Job, bytes]]:
            for job in jobs:
                ending = attempt(job.finish if job.has_begun else partial(_pack, job))
                if ending.value is None:
                    ended_here.append((job, ending))
                else:
                    yield job, ending.value

        for job, result in as_tasks(works(), plan):
            stored = attempt(partial(_store, job, result))
            yield job, stored.value or stored
        yield from ended_here


def _pack(job: Job) -> bytes:
    from fedsim.runtimes.ray_shipping import pack

    with training_process(), drafted(job.source, job.request) as draft:
        scenario = check_scenario(draft, {})
        # Tensors on this machine's GPU could not be unpacked on one without.
        on_cpu = replace(scenario, runtime=scenario.runtime.model_copy(update={"device": "cpu"}))
        experiment = Experiment.prepare(on_cpu, format=job.request.format)
        return pack(partial(_run, replace(experiment, scenario=scenario)))


def _run(experiment: Experiment) -> tuple[Ending, Files]:
    with tempfile.TemporaryDirectory() as out, training_process():
        request = Request(quiet=True, curves=False)
        ending = attempt(lambda: run_prepared(experiment, Path(out), request, Signals()))
        files = (path for path in Path(out).rglob("[!.]*") if path.is_file())
        contents = {path.relative_to(out).as_posix(): path.read_bytes() for path in files}
        return replace(ending, value=None), contents


def _store(job: Job, result: Callable[[], tuple[Ending, Files]]) -> Ending:
    ending, files = result()
    if files:
        with atomic_folder(job.folder) as folder:
            write_files(folder, files)
    return ending
