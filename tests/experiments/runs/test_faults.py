"""Full disks, sudden deaths, strangers' folders, and scenarios beyond the machine."""

import gzip
import json
import multiprocessing
import random
import resource
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
from support import assert_identical, invoke

import fedsim
from fedsim.core import limits
from fedsim.core.storage.formats import FORMAT
from fedsim.core.storage.text_files import read_bytes
from fedsim.experiments.run_folder import RunFolder

KEYS = {"rounds": 60, "strategy.name": "scaffold", "server.clients_per_round": 2}
KEYS |= {"runtime.checkpoint_seconds": 0, "model.hidden": [4], "client.batch_size": 50}


@contextmanager
def files_of_at_most(size):
    """The system then fails a write part of the way through, as it does on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_disk_that_fills_up_loses_no_finished_round(run):
    unbroken = run(KEYS)
    full = pytest.raises(fedsim.RunError, match=r"Make room.*\n.*after round 2\d")
    with full as failure, files_of_at_most(8000):
        run(KEYS, out="full")
    assert f"after round {len(RunFolder(Path('full')).read_metrics())}." in str(failure.value)
    assert_identical(fedsim.resume("full", quiet=True).folder, unbroken.folder)


def test_a_disk_that_is_full_from_the_start_leaves_a_folder_that_can_be_used(run):
    with pytest.raises(fedsim.InputError, match="Make room"), files_of_at_most(1000):
        run(out="full")
    assert run({"rounds": 1}, out="full").summary["status"] == "completed"


def test_a_place_that_cannot_be_written_is_refused_before_the_data_is_read(run):
    Path("file").touch()
    with pytest.raises(fedsim.InputError, match="not a writable folder"):
        run({"data.name": "table", "data.path": "absent.csv"}, out="file/run")


@pytest.mark.slow
def test_killed_again_and_again_at_random_moments_a_run_ends_with_the_same_bits(run):
    context, moments = multiprocessing.get_context("forkserver"), random.Random(0)
    context.set_forkserver_preload(["fedsim.experiments.sweeps.local"])
    folder, finished = run(KEYS, stop_after=1).folder, 1
    for _ in range(6):
        process = context.Process(target=partial(fedsim.resume, folder, quiet=True))
        process.start()
        while process.is_alive() and len(RunFolder(folder).read_metrics()) <= finished:
            time.sleep(0.002)
        time.sleep(moments.uniform(0, 0.05))
        process.kill()
        process.join()
        before, finished = finished, len(RunFolder(folder).read_metrics())
        assert finished >= before
    assert_identical(fedsim.resume(folder, quiet=True).folder, run(KEYS).folder)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("run.json", '{"format": 1}'),
        ("run.json", "[" * 100_000),
        ("scenario.toml", "seed = 0"),
        ("metrics.jsonl", '"text"\n'),
        ("summary.json", "[]"),
        ("population.json", '{"labels": 3, "accuracy": ["x"]}'),
    ],
    ids=lambda value: value[:16],
)
def test_a_tampered_folder_gets_one_error_from_the_report(name, content, run):
    (run({"rounds": 1}, out="run").folder / name).write_text(content)
    result = invoke("report", "run")
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"data.name": "synthetic", "data.samples": 10**9}, "data.samples: .* 240.0 GB"),
        ({"model.hidden": [3000, 3000]}, "model.name: training 9,228,010 parameters"),
        ({"model.hidden": [10**8, 10**8]}, "does not fit in this machine's memory"),
        ({"strategy.name": "isgd", "partition.clients": 1400, "model.hidden": [512]}, "own model"),
        (
            {
                "strategy.name": "isgd",
                "strategy.link_loss": 0.1,
                "data.name": "quadratic",
                "partition.clients": 10**4,
            },
            "sparse",
        ),
        ({"rounds": 10**9}, "rounds: should be less than or equal to 100000000"),
    ],
)
def test_what_cannot_fit_is_refused_before_it_starts(keys, complaint, run, monkeypatch):
    monkeypatch.setattr(limits, "memory", lambda: 500_000_000)
    with pytest.raises(fedsim.InputError, match=complaint):
        run(keys, out="out")
    assert not Path("out").exists()


@pytest.mark.slow
def test_state_that_the_disk_cannot_hold_is_refused(run):
    keys = {"data.name": "synthetic", "data.samples": 2_000_000, "data.features": 1}
    keys |= {"partition.clients": 1_000_000, "model.hidden": [3000, 3000]}
    with pytest.raises(fedsim.InputError, match=r"state would need about 72,\d\d\d.\d GB in out"):
        run(keys | {"strategy.name": "fedadmm"}, out="out")


@pytest.mark.parametrize("depth", [33, 100_000])
def test_deep_nesting_is_refused(depth):
    deep = "[" * depth + "]" * depth
    Path("deep.toml").write_text(f"[model]\nhidden = {deep}")
    for arguments in (["deep.toml"], [f"--set=model.hidden={deep}"]):
        result = invoke("run", *arguments)
        assert (result.exit_code, "nests more than 32" in result.stderr) == (2, True)


def test_a_small_archive_of_a_huge_file_is_not_unpacked():
    Path("bomb.gz").write_bytes(gzip.compress(bytes(2**24)) * 1000)
    with pytest.raises(fedsim.InputError, match="more than 32 MB"):
        read_bytes(Path("bomb.gz"), 2**25)


def test_a_sweep_from_before_a_key_existed_is_still_its_own():
    arguments = ["sweep", "demo", "--set=rounds=1", "--out=out"]
    invoke(*arguments)
    stored = Path("out/seed=0/scenario.toml")
    stored.write_text(stored.read_text().replace("momentum = 0.0\n", ""))
    assert invoke(*arguments).exit_code == 0
    assert "(client.momentum)" in invoke(*arguments, "--set=client.momentum=0.5").stderr
    assert json.loads(Path("out/sweep.json").read_text())["format"] == FORMAT


def test_a_full_scratch_disk_gives_a_message_and_the_run_resumes(run):
    keys = {"rounds": 2, "strategy.name": "scaffold", "runtime.state_megabytes": 0}
    with (
        pytest.raises(fedsim.RunError, match=r"no room.*TMPDIR") as failure,
        files_of_at_most(10**5),
    ):
        run(keys, out="full")
    assert "Traceback" not in str(failure.value)
    assert_identical(fedsim.resume("full", quiet=True).folder, run(keys).folder)


@pytest.mark.parametrize(
    "command",
    [
        ["attack", "run", "--method=dlg", "--iterations=1", "--out=out"],
        pytest.param(["report", "run", "--out=out"], marks=pytest.mark.slow),
        ["sweep", "run/scenario.toml", "--out=out"],
    ],
    ids=lambda command: command[0],
)
def test_a_command_that_met_a_full_disk_works_once_there_is_room(command, run):
    keys = {"rounds": 1, "data.train_size": 10, "model.hidden": [4], "record.clients": [0]}
    run(keys, out="run")
    with files_of_at_most(1000):
        result = invoke(*command)
    assert (result.exit_code, "Make room" in result.stderr) == (2, True)
    assert invoke(*command).exit_code == 0


def test_a_scratch_disk_that_is_full_before_the_imports_gives_a_message():
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"
    command = [sys.executable, "-Bc", f"{limit}; from fedsim.cli.app import main; main()"]
    result = subprocess.run([*command, "run", "demo"], capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (2, False), result.stderr
