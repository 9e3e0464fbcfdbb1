"""A paper's recipe gives on real devices and on other runtimes what it gives in this process."""

import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from deployments import free_port
from support import COMMAND, assert_agree, invoke, write_from_the_manual

import fedsim
from fedsim.experiments.run_folder import RunFolder

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("processes")]

CODE = """
import torch

def data():
    inputs = torch.randn(140, 1, 3, 3, generator=torch.Generator().manual_seed(0))
    labels = (inputs.sum(dim=(1, 2, 3)) > 0).long()
    parts = list(zip(inputs.split(28), labels.split(28)))
    named = dict(zip(["train", "test", "validation", "server"], parts))
    return named | {"test_sets": {"other": parts[4]}}

def network():  # in float32, Adam would amplify the rounding of a distillation's tiny gradients
    layers = torch.nn.Flatten(), torch.nn.Linear(9, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2)
    return torch.nn.Sequential(*layers).double()

def factor(round, rounds):
    return 1 / round
"""
STUDY = """
rounds = 20
data.name = "study.py:data"
model.name = "study.py:network"
partition.clients = 2
strategy = { name = "feddf.py:FedDF", steps = 2 }
server = { keep_best = true, patience = 2 }

[client]
momentum = 0.5
nesterov = true
warmup_rounds = 2
lr_schedule = "study.py:factor"
"""


@pytest.fixture(autouse=True)
def files():
    for name in ("feddf", "fedproto"):
        write_from_the_manual(name)
    Path("study.py").write_text(CODE)
    Path("study.toml").write_text(STUDY)


@pytest.mark.skipif(not shutil.which("nginx", path="/usr/sbin:/usr/bin"), reason="install nginx")
def test_on_devices(run):
    where = f"--server=localhost:{free_port()}", "--out=out", "--split"
    made = invoke("deploy", "init", "study.toml", *where)
    assert made.exit_code == 0, made.stderr
    devices = (["join", f"out/devices/device-{number}"] for number in range(2))
    with ExitStack() as stack:
        for command in (["serve", "out/server"], *devices):
            process = stack.enter_context(subprocess.Popen([*COMMAND, "deploy", *command]))
            stack.callback(process.terminate)
        result = invoke("deploy", "submit", "out/server", "--name=first")
    assert result.exit_code == 0, result.stderr
    deployed, simulated = RunFolder(Path("out/server/runs/first")), run(scenario="study.toml")
    assert_agree(deployed.path, simulated.folder, 1e-10)
    assert simulated.summary["rounds"] < 20
    for name in ("status", "rounds", "best_round", "other_accuracy"):
        assert deployed.read_summary()[name] == simulated.summary[name]


@pytest.mark.parametrize("kind", ["ray", "processes"])
def test_prototypes_a_backdoor_and_a_warm_start_on_another_runtime(kind, run):
    keys = {"rounds": 2, "data.name": "study.py:data", "partition.clients": 2}
    keys |= {"partition.kind": "rotation", "partition.domains": 2}
    keys |= {"model.start_from": str(run(keys).folder), "strategy.name": "fedproto.py:FedProto"}
    keys |= {"adversary.kind": "backdoor", "adversary.size": 1}
    there, here = run(keys | {"runtime.kind": kind, "runtime.workers": 2}), run(keys)
    assert_agree(there.folder, here.folder)
    assert there.summary["backdoor_loss"] == pytest.approx(here.summary["backdoor_loss"])


def test_a_sweep_sends_the_servers_samples_to_a_cluster(run):
    swept = fedsim.sweep("study.toml", overrides={"runtime.kind": "ray"}, out="swept", quiet=True)
    assert_agree(swept.folder / "seed=0", run(scenario="study.toml").folder)
