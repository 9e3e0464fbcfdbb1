import shutil
import subprocess
from pathlib import Path

import pytest
from support import assert_agree, cli, sets
from torch import nn

import fedsim
from fedsim import InputError

pytestmark = pytest.mark.xdist_group("processes")

PROCESSES = {"runtime.kind": "processes", "runtime.workers": 2}
SMALL = {"rounds": 3, "partition.clients": 5, "server.clients_per_round": 3, "client.epochs": 2}

FAILING = """
from fedsim.strategies.fedavg import FedAvg

from helper import LAST_ROUND


class Failing(FedAvg):
    def train(self, cohort, z):
        assert cohort.round <= LAST_ROUND, "one round too many"
        return super().train(cohort, z)
"""


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fedrep", "ditto", "fedbuff", "power-of-choice"])
def test_real_processes_give_the_local_personal_metrics(strategy, run):
    keys = SMALL | {"strategy.name": strategy, "partition.test_fraction": 0.2}
    keys |= {"model.activation": "tanh", "adversary.kind": "ipm"}
    local, real = run(keys), run(keys | PROCESSES)
    assert_agree(real.folder, local.folder)
    assert real.summary["personal_loss"] == pytest.approx(local.summary["personal_loss"], abs=1e-5)


def processes_that_name(folder):
    listed = subprocess.run(["ps", "-eww", "-o", "args"], capture_output=True, text=True).stdout
    return [line for line in listed.splitlines() if str(folder) in line]


@pytest.mark.parametrize(
    "strategy",
    ["fedadmm-insa", *(pytest.param(name, marks=pytest.mark.slow) for name in ("fedavg", "isgd"))],
)
def test_real_processes_take_over_from_local_and_give_its_model(strategy, run):
    keys = SMALL | {"strategy.name": strategy, "record.truth": True, "adversary.kind": "noise"}
    keys |= {"privacy.noise_at": "client", "privacy.noise_multiplier": 0.001}
    keys["model.activation"] = "tanh"  # at a ReLU's kink, rounding alone can switch a gradient
    folder = run(keys, stop_after=1).folder
    local = shutil.copytree(folder, Path("local"))  # with the same secret key
    result = cli("resume", folder, *sets(PROCESSES))
    assert result.returncode == 0, result.stderr
    assert "2 SuperNodes" in result.stderr
    assert "round 3/3" in result.stderr
    fedsim.resume(local, quiet=True)
    assert_agree(folder, local)
    assert len(list((folder / "truth").iterdir())) == len(list((local / "truth").iterdir()))


@pytest.mark.slow
def test_real_processes_give_the_local_model_under_dp_sgd(run):
    keys = SMALL | {
        "privacy.unit": "sample",
        "privacy.noise_multiplier": 1,
        "privacy.noise_seed": 0,
    }
    keys["model.activation"] = "tanh"
    local, real = run(keys), run(keys | PROCESSES)
    assert_agree(real.folder, local.folder)
    assert real.summary["epsilon"] == local.summary["epsilon"]


@pytest.mark.slow
def test_a_failed_run_exits_with_1_and_leaves_no_process(tmp_path, monkeypatch):
    Path("failing.py").write_text(FAILING)
    Path("helper.py").write_text("LAST_ROUND = 1")
    Path("scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    keys = SMALL | PROCESSES | {"runtime.workers": 1, "strategy.name": "failing.py:Failing"}
    result = cli("run", *sets(keys), "--out=out")
    assert result.returncode == 1
    assert "one round too many" in result.stderr
    assert "failed after round 1" in result.stderr
    assert processes_that_name(tmp_path / "scratch") == []
    assert list(Path("scratch").glob("fedsim-*")) == []


@pytest.mark.slow
def test_workers_read_a_random_dataset_themselves(run):
    keys = {"rounds": 2, "data.train_size": 60, "data.test_size": 10, "client.optimizer": "sgd"}
    keys |= {"partition.clients": 3, "adversary.kind": "label-flip"}
    result = cli("run", "segmentation", *sets(keys | PROCESSES), "--out=out")
    assert result.returncode == 0, result.stderr
    assert_agree("out", run(keys, "segmentation").folder)


def test_a_live_module_is_refused_before_anything_starts(run):
    with pytest.raises(InputError, match="Put it in a file"):
        run(PROCESSES, model=nn.Sequential(nn.Flatten(), nn.Linear(64, 10)))
