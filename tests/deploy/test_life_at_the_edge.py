"""A real server and two real devices, through new data, spent budgets, pauses and absences."""

import json
import os
import signal
import time
from datetime import datetime, timedelta
from pathlib import Path

import psutil
import pytest
import torch
from deployments import NAMES, NEEDS_NGINX, Deployment, rounds_of, until
from safetensors.torch import load_file
from support import assert_agree, invoke
from torch import nn

from fedsim import load_model
from fedsim.experiments.run_folder import RunFolder

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("edge"), NEEDS_NGINX]

NETWORK = """
import time
from pathlib import Path

import torch
from torch import nn

from fedsim.federation.messages import Report


class Network(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))


def to_content(report, honest=vars(Report).get("honest", Report.to_content)):
    while Path("stall").exists():
        Path("stalled").touch()
        time.sleep(0.02)
    if Path("greedy").exists():
        torch.ones(10**9)
    Path("threads").write_text(str(torch.get_num_threads()))
    return honest(report)


Report.honest, Report.to_content = to_content.__defaults__[0], to_content
"""
DP_SGD = {"privacy.unit": "sample", "privacy.noise_multiplier": 2, "client.batch_size": 5}


@pytest.fixture
def site(tmp_path):
    with Deployment(tmp_path, NETWORK).running() as site:
        yield site


def add_rows(site, count):
    with (site.device("north") / "data/all.csv").open("a") as file:
        file.writelines(f"\n{n},1,-1,0.5,2,b" for n in range(count))


def roster_of(folder):
    return json.loads((folder / "run.json").read_text())["devices"]


def test_new_rows_count_from_the_next_round_as_in_a_plain_loop(site):
    keys = {"rounds": 4, "client.batch_size": "full", "client.lr": 0.1}
    (stall := site.device("south") / "stall").touch()
    folder = site.begin("growth", keys)
    until((site.device("south") / "stalled").exists)
    add_rows(site, 7)
    site.restart("north")
    stall.unlink()
    site.finish(folder)
    (change,) = roster_of(folder)["resizes"]
    assert (change["device"], change["from"], change["to"]) == ("north", 30, 37)
    # With full batches, a round of FedAvg is a step of gradient descent on the pooled rows.
    rows = [line.split(",") for line in (site.root / "all.csv").read_text().splitlines()[1:]]
    grown = rows + [[n, 1, -1, 0.5, 2, "b"] for n in range(7)]
    scaling = RunFolder(folder).read_spec().input_scaling
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))
    model.load_state_dict(load_file(folder / "start.safetensors"))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for round in range(1, 5):
        used = grown if round > change["after_round"] else rows
        inputs = torch.tensor([[float(value) for value in row[:5]] for row in used])
        inputs = (inputs - torch.tensor(scaling.mean)) / torch.tensor(scaling.std)
        labels = torch.tensor(["abc".index(row[5]) for row in used])
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    torch.testing.assert_close(load_file(folder / "model.safetensors"), dict(model.state_dict()))


def test_a_method_that_rests_on_the_sizes_goes_on_with_its_first_rows(site, run):
    keys = {"strategy.name": "fedadmm", "rounds": 60}
    folder = site.begin("pinned", keys)
    site.stall("north", folder, 1)
    add_rows(site, 7)
    (site.device("north") / "stall").unlink()
    site.restart("north")
    site.finish(folder)
    assert "goes on with its 30 samples, and without 7 new ones" in site.log("north")
    assert_agree(folder, run(keys, site.root / "study.toml").folder)


def test_a_run_that_needs_a_device_goes_on_after_that_has_deleted_a_row(site):
    folder = site.begin("erasure", {"rounds": 10**5})
    until(lambda: rounds_of(folder))
    invoke("deploy", "stop", folder)
    until(lambda: RunFolder(folder).status() == "stopped")
    table = site.device("north") / "data/all.csv"
    table.write_text(table.read_text().rpartition("\n")[0])
    site.restart("north")
    invoke("deploy", "resume", folder, f"--rounds={rounds_of(folder) + 2}", "--detach")
    assert {row["cohort"] for row in site.finish(folder)} == {2}
    assert roster_of(folder)["sizes"][0] == 29


def test_a_budget_holds_over_runs_and_restarts(site):
    site.trust(DP_SGD)
    spent = site.submit("first", DP_SGD)[1].joinpath("client-epsilons.csv").read_text()
    north = float(spent.splitlines()[1].split(",")[-1])
    with site.terms("north", max_epsilon=1.2 * north):
        site.restart("north")
        assert until(lambda: site.status()["details"]["north"]["epsilon"]) == pytest.approx(north)
        assert "needs noise on the client" in site.submit("plain", {})[0].stderr
        result, folder = site.submit("second", DP_SGD)
    assert "leaves it 1 of the 3 rounds to come" in result.stderr
    assert "past its owner's max_epsilon" in result.stderr
    assert rounds_of(folder) == 1
    assert len((site.device("north") / "state/ledger.jsonl").read_text().splitlines()) == 4


def test_a_device_keeps_to_its_threads_memory_and_hours(site, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    with site.terms("north", max_threads=1, max_memory_gb=1):
        site.restart("north")
        assert "completed" in site.submit("within", {})[0].stdout
        assert (site.device("north") / "threads").read_text() == "1"
        (site.device("north") / "greedy").touch()
        assert "max_memory_gb of 1" in site.submit("beyond", {})[0].stderr
        (site.device("north") / "greedy").unlink()
    opens = datetime.now() + timedelta(minutes=2)
    with site.terms("north", hours=f"{opens:%H:%M}-{opens + timedelta(hours=1):%H:%M}"):
        site.restart("north")
        until(
            lambda: f"resting until {opens:%H:%M}" in invoke("deploy", "status", site.server).stdout
        )
        assert "completed" in site.submit("later", {})[0].stdout
    assert datetime.now() >= opens.replace(second=0, microsecond=0)


@pytest.mark.parametrize("strategy", ["ditto", "isgd"])
def test_a_device_that_missed_the_end_gets_its_own_model_later(strategy, site, run):
    keys = {"strategy.name": strategy, "rounds": 30, "client.batch_size": "full"}
    folder = site.begin("personal", keys)
    site.finish(folder)
    simulated = run(keys, site.root / "study.toml").folder
    for client, name in enumerate(NAMES):
        own = load_model(site.device(name) / "state/models/personal").state_dict()
        expected = load_model(simulated, client=client).state_dict()
        torch.testing.assert_close(own, expected, atol=1e-5, rtol=0)
    folder = site.begin("missed", keys | {"rounds": 10**5, "server.quorum": 1})
    until(lambda: rounds_of(folder))
    site.processes["south"].terminate()
    site.processes["south"].wait()
    site.wind_up(folder)
    assert (folder / "undelivered.txt").read_text() == "south\n"
    table = site.device("south") / "data/all.csv"
    table.write_bytes(table.read_bytes().rpartition(b"\r\n")[0])
    site.start("south")
    until(lambda: not (folder / "undelivered.txt").exists())
    assert invoke(
        "predict", site.device("south") / "state/models/missed", site.root / "all.csv"
    ).stdout


def test_a_pause_of_over_a_minute_costs_no_device_its_round(site):
    folder = site.begin("sleep", {"rounds": 10**5, "server.quorum": 1, "server.deadline": 30})
    until(lambda: rounds_of(folder))
    server = psutil.Process(site.processes["server"].pid)
    sleepers = [server, *server.children(recursive=True)]
    for number in (signal.SIGSTOP, signal.SIGCONT):
        for process in sleepers:
            process.send_signal(number)
        time.sleep(75 * (number == signal.SIGSTOP))
    wanted = rounds_of(folder) + 3
    until(lambda: rounds_of(folder) >= wanted)
    assert {tuple(row["participants"]) for row in site.wind_up(folder)} == {tuple(NAMES)}


def test_a_killed_server_leaves_no_key_and_a_bundle_with_its_own_key_still_joins(site, monkeypatch):
    """Formats 1 and 2 had the device's key in the bundle, and no token or limit on samples."""
    (scratch := site.root / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    north = site.device("north")
    (north / "state/device.key").rename(north / "device.key")
    for path in (north / "token.txt", site.server / "devices/north.token"):
        path.unlink()
    (north / "device.toml").write_text(f'server = "localhost:{site.port}"\ndata = "data/all.csv"')
    settings = (site.server / "server.toml").read_text().partition("max_samples")[0]
    (site.server / "server.toml").write_text(settings)
    site.kill("server")
    time.sleep(1)
    site.start("server")
    site.restart("north")
    assert "completed" in site.submit("old", {})[0].stdout
    listeners = psutil.Process(site.processes["server"].pid).net_connections()
    assert {own.laddr.ip for own in listeners if own.status == "LISTEN"} == {"127.0.0.1"}
    site.kill("server")
    left = [Path(folder, name) for folder, _, names in os.walk(scratch) for name in names]
    assert "nginx.conf" in [path.name for path in left]
    assert not [p for p in left if not p.is_symlink() and b"PRIVATE KEY" in p.read_bytes()]
