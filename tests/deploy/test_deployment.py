"""One real server and two real devices, which the tests of this file use in turn."""

import json
import shutil
import ssl
import subprocess
import time
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch
from fedsim.attacks import attack
from safetensors.torch import load_file
from support import COMMAND, assert_agree, blobs, checkpoint, invoke, sets
from torch import nn

from fedsim import RunError
from fedsim.deploy import device_experiment
from fedsim.deploy.device import join
from fedsim.deploy.server_bundle import ServerBundle
from fedsim.experiments.run_folder import RunFolder
from fedsim.experiments.runs.request import Request, drafted
from fedsim.experiments.scenario.scenario import check_scenario
from fedsim.runtimes.superlink import keys
from fedsim.runtimes.superlink.apps import App
from fedsim.runtimes.superlink.children import free_port

pytestmark = [
    pytest.mark.xdist_group("processes"),
    pytest.mark.skipif(
        not shutil.which("nginx", path="/usr/sbin:/usr/bin"), reason="install nginx"
    ),
]

# A device stalls, fails, or sends a wrong shape, while a file in its working folder says so.
NETWORK = """
import time
from pathlib import Path

from torch import nn

from fedsim import RunError
from fedsim.federation.messages import Report


class Network(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


def to_content(report, honest=vars(Report).get("honest", Report.to_content)):
    while Path("stall").exists():
        Path("stalled").touch()
        time.sleep(0.02)
    Path("sent").write_text(" ".join(name for name in report.means if "." not in name))
    if Path("fail").exists():
        raise RunError("cannot train on the patient's row")
    if Path("garble").exists():
        report.means.update({name: value[1:] for name, value in report.means.items()})
    return honest(report)


Report.honest, Report.to_content = to_content.__defaults__[0], to_content
"""
SCENARIO = """
rounds = 3
data = { name = "table", path = "all.csv", target = "kind", test_fraction = 0 }
partition = { kind = "column", column = "site" }
model = { name = "network.py:Network" }
server = { quorum = 2 }
"""
NAMES = ["north", "south"]


def until(condition):
    deadline = time.monotonic() + 180
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


class Deployment:
    def __init__(self, root):
        self.root, self.server, self.port = root, root / "out/server", free_port()
        self.processes = {}
        inputs, labels = blobs(50)
        rows = [[*map(str, x), "abc"[y]] for x, y in zip(inputs.tolist(), labels, strict=True)]
        sites = {"north": rows[:30], "south": [row for row in rows[30:] if row[-1] != "a"]}
        lines = [",".join([*row, site]) for site in NAMES for row in sites[site]]
        (root / "all.csv").write_text("\n".join(["v,w,x,y,z,kind,site", *lines]))
        (root / "network.py").write_text(NETWORK)
        (root / "study.toml").write_text(SCENARIO)
        where = [f"--server=localhost:{self.port}", "--devices=south,north", f"--out={root}/out"]
        assert invoke("deploy", "init", root / "study.toml", *where).exit_code == 0
        # One device keeps its table as a German spreadsheet would, with the columns reversed.
        north = "\n".join(map(",".join, [[*"vwxyz", "kind"], *sites["north"]]))
        south = "\r\n".join(";".join(row[::-1]) for row in [[*"VWXYZ", "Kind"], *sites["south"]])
        (self.device("north") / "data/all.csv").write_text(north)
        (self.device("south") / "data/all.csv").write_text(south.replace(".", ",").upper())

    def device(self, name):
        return self.root / "out/devices" / name

    def start(self, name):
        folder = self.server if name == "server" else self.device(name)
        command = [*COMMAND, "deploy", "serve" if name == "server" else "join", "."]
        with (self.root / f"{name}.log").open("a") as log:
            self.processes[name] = subprocess.Popen(command, cwd=folder, stderr=log)

    def kill(self, name):
        self.processes[name].kill()
        self.processes[name].wait()

    def status(self):
        return json.loads(invoke("deploy", "status", self.server, "--json").stdout)

    def submit(self, name, overrides, *more):
        result = invoke("deploy", "submit", self.server, "--name", name, *sets(overrides), *more)
        return result, self.server / "runs" / name

    def trust(self, overrides):
        bundle = ServerBundle(self.server)
        with drafted(bundle.scenario, Request(overrides)) as draft:
            planned = device_experiment.plan(
                check_scenario(draft, {}), device_experiment.remote_of(bundle, 2)
            )
        for name in NAMES:
            with (self.device(name) / "trusted-apps.txt").open("a") as file:
                print("\n" + App.of(planned.blueprint, planned.setup).digest, file=file)

    def begin(self, name, overrides):
        self.trust(overrides)
        return self.submit(name, overrides, "--detach")[1]

    def finish(self, folder):
        until(lambda: not (folder / "queued").exists())
        assert not (folder / "error.txt").exists(), (folder / "error.txt").read_text()
        return RunFolder(folder).read_metrics()

    def stall(self, name, folder, after_round):
        until(lambda: len(RunFolder(folder).read_metrics()) >= after_round)
        (self.device(name) / "stalled").unlink(missing_ok=True)
        (self.device(name) / "stall").touch()
        until((self.device(name) / "stalled").exists)

    def stored_state(self, name, folder):
        """The state of the device that the server's checkpoint says it accepted."""
        token = checkpoint(folder)["client/fedsim.ticket"][NAMES.index(name)]
        run = json.loads((folder / "run.json").read_text())["devices"]["run"]
        files = self.device(name) / "state/runs" / run
        assert len(list(files.glob("ticket-*"))) <= 2
        return load_file(files / f"ticket-{int(token)}.safetensors")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = Deployment(tmp_path_factory.mktemp("deployment"))
    try:
        for name in ("server", *NAMES):
            site.start(name)
        until(lambda: set(site.status()["devices"].values()) == {"online"})
        yield site
    finally:
        for process in site.processes.values():
            process.terminate()
        for process in site.processes.values():
            process.wait()


def test_an_app_runs_only_once_the_owners_trust_it(site):
    result, folder = site.submit("new", {"strategy.name": "fedprox"})
    assert result.exit_code == 1
    assert "south refused: it does not trust the app" in result.stderr
    assert "fedprox" in (site.device("south") / "state/offered/app.toml").read_text()
    digest = result.stderr.split("the app ")[-1][:64]
    for name in NAMES:
        with (site.device(name) / "trusted-apps.txt").open("a") as file:
            file.write(f"\r\n {digest.upper()}  # FedProx")
    result = invoke("deploy", "resume", folder)
    assert "completed" in result.stdout, result.stderr
    assert "round 3/3" in result.stderr
    assert site.status()["runs"]["new"] == {"status": "completed", "round": 3, "rounds": 3}


@pytest.mark.parametrize(
    "keys",
    [
        {"strategy.name": "fedbn", "partition.test_fraction": 0.25, "client.epochs": 9},
        {"strategy.name": "power-of-choice", "server.clients_per_round": 1},
    ],
    ids=lambda keys: keys["strategy.name"],
)
def test_devices_keep_layers_score_their_own_test_parts_and_answer_polls(keys, site, run):
    folder = site.begin(keys["strategy.name"], keys)
    last = site.finish(folder)[-1]
    if "partition.test_fraction" in keys:
        assert round(last["personal_accuracy"] * 11, 9) % 1 == 0  # 8 and 3 samples are held out
        assert 0.5 < last["personal_accuracy_worst_tenth"] <= last["personal_accuracy_mean"]
        assert site.stored_state("north", folder)["client/fedsim.kept.buffers"][0, -1] == 3 * 9 * 3
        assert load_file(folder / "model.safetensors")["1.num_batches_tracked"] == 0
    else:
        assert_agree(folder, run(keys, site.root / "study.toml").folder)
        assert (last["polled"], last["cohort"]) == (2, 1)


def test_asynchronous_rounds_go_on_while_a_device_stalls_and_take_its_stale_update(site, run):
    keys = {"strategy.name": "fedasync", "rounds": 14, "server.log_clients": True}
    stall = site.device("south") / "stall"
    stall.touch()
    folder = site.begin("async", keys)
    try:
        until(lambda: len(RunFolder(folder).read_metrics()) >= 3)
    finally:
        stall.unlink()
    rows = site.finish(folder)
    first = next(row for row in rows if row["clients"]["id"] == [1])
    assert first["staleness"] == first["round"] - 1 >= 3
    assert {row["cohort"] for row in rows} == {1}
    model = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
    model.load_state_dict(load_file(folder / "model.safetensors"))
    pooled = run({"rounds": 0}, site.root / "study.toml", model=model)
    assert rows[-1]["train_loss"] == pytest.approx(pooled.summary["train_loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("strategy", "compression"),
    [
        ("fedavg", {"compression.kind": "top-k", "compression.fraction": 0.3}),
        ("fedadmm-insa", {}),
        ("isgd", {"compression.bits": 5}),
    ],
)
def test_devices_give_the_simulations_model_and_metrics(strategy, compression, site, run):
    keys = {"strategy.name": strategy, "client.epochs": 2} | compression
    folder, local = site.begin(strategy, keys), run(keys, site.root / "study.toml")
    rows = site.finish(folder)
    assert_agree(folder, local.folder)
    assert bool((site.device("north") / "sent").read_text()) != bool(compression)
    for name in ("train_loss", "train_accuracy", "local_epochs", "bytes_up"):
        assert [row[name] for row in rows] == pytest.approx(
            [row[name] for row in local.metrics], abs=1e-5
        )


def test_samples_are_recorded_only_where_the_owner_allows_it(site):
    settings = site.device("north") / "device.toml"
    settings.write_text(settings.read_text().replace("samples = false", "samples = true"))
    folder = site.begin("recorded", {"rounds": 1, "record.truth": True})
    site.finish(folder)
    assert [path.name for path in (folder / "truth").iterdir()] == ["round-1-client-0.safetensors"]
    shutil.copytree(folder, "copy")
    assert attack("copy", client=1, options={"iterations": 3}, quiet=True)["status"] == "completed"


def test_late_and_misshapen_replies_leave_no_state_but_are_charged(site):
    privacy = {"privacy.noise_at": "client", "privacy.noise_multiplier": 0.01}
    keys = {"strategy.name": "fedadmm", "server.quorum": 1, "server.deadline": 4, "rounds": 10_000}
    folder = site.begin("faults", keys | privacy)

    def dropped(why):
        return [row for row in RunFolder(folder).read_metrics() if row.get("dropped") == {why: [1]}]

    # On a busy machine a device may miss the first deadlines, and then has no state yet.
    until(lambda: any("dropped" not in row for row in RunFolder(folder).read_metrics()))
    site.stall("south", folder, 1)
    until(lambda: dropped("late"))
    (site.device("south") / "garble").touch()
    (site.device("south") / "stall").unlink()
    until(lambda: dropped("misshapen"))
    (site.device("south") / "fail").touch()
    until(lambda: dropped("refused"))
    assert invoke("deploy", "stop", folder).exit_code == 0
    until(lambda: RunFolder(folder).status() == "stopped")
    (site.device("south") / "garble").unlink()
    (site.device("south") / "fail").unlink()
    assert "patient" in (site.root / "south.log").read_text()
    assert "patient" not in (folder / "log.txt").read_text()
    assert "Rejected a reply from south: late" in (folder / "log.txt").read_text()
    assert_sums_agree(site, folder)
    ledger = [json.loads(line) for line in (folder / "ledger.jsonl").read_text().splitlines()]
    assert ledger[dropped("late")[0]["round"] - 1]["clients"] == [0, 1]
    assert json.loads((folder / "summary.json").read_text())["privacy"]["simulated"] is False


def assert_sums_agree(site, folder):
    """The server's sums are those of alpha (beta u - lambda) and of alpha beta."""
    server = checkpoint(folder)
    sizes = np.array(json.loads((folder / "run.json").read_text())["devices"]["sizes"])
    states = [site.stored_state(name, folder) for name in NAMES]
    terms = [
        (
            share * (s["client/penalty"] * s["client/model"] - s["client/dual"]),
            share * s["client/penalty"],
        )
        for share, s in zip(sizes / sizes.sum(), states, strict=True)
    ]
    for name, parts in zip(
        ("server/numerator", "server/denominator"), zip(*terms, strict=True), strict=True
    ):
        torch.testing.assert_close(
            server[name].flatten(), sum(parts).flatten().double(), atol=1e-5, rtol=0
        )


@pytest.mark.slow
def test_a_killed_device_and_then_a_killed_server_change_nothing(site, run):
    keys = {"strategy.name": "fedadmm-insa", "client.epochs": 2, "rounds": 9}
    folder = site.begin("crashes", keys)
    site.stall("south", folder, 1)
    site.kill("south")
    (site.device("south") / "stall").unlink()
    done = len(RunFolder(folder).read_metrics())
    site.start("south")
    site.stall("north", folder, done + 1)
    site.kill("server")
    (site.device("north") / "stall").unlink()
    site.start("server")
    rows = site.finish(folder)
    assert [(row["round"], row["cohort"]) for row in rows] == [(r, 2) for r in range(1, 10)]
    assert_sums_agree(site, folder)
    assert_agree(folder, run(keys, site.root / "study.toml").folder)


@pytest.mark.parametrize(
    "route",
    [
        "v1/control/start-run",
        "v1/control/register-node",
        "v1/runtime/acquire-task",
        "v1/fleet/register-node",
        "v1/fleet/..%2fcontrol/register-node",
        "v1/fleet/get-run/%2e%2e/%2e%2e/control/start-run",
    ],
)
def test_the_exposed_port_has_only_the_devices_routes(route, site):
    verify = ssl.create_default_context(cafile=site.server / "ca.crt")
    with httpx.Client(
        base_url=f"https://127.0.0.1:{site.port}", verify=verify, trust_env=False
    ) as client:
        assert client.post(route).status_code == 404
        assert client.post("v1/fleet/get-run").status_code != 404


def test_strangers_and_wrong_certificates_are_turned_away_with_the_reason(site):
    shutil.copytree(site.device("north"), "copy")
    keys.write_device_key(Path("copy"))
    with pytest.raises(RunError, match="never added, or was revoked"):
        join(Path("copy"), None, None)
    keys.write_certificates(Path("copy"), ["localhost"])
    with pytest.raises(RunError, match=r"certificate .* is not one that this device trusts"):
        join(Path("copy"), None, None)


def test_a_revoked_device_is_shut_out_and_an_added_one_is_registered(site):
    assert invoke("deploy", "add", site.server, "east").exit_code == 0
    assert invoke("deploy", "revoke", site.server, "south").exit_code == 0
    assert site.processes["south"].wait(120) == 1
    assert "was revoked" in (site.root / "south.log").read_text()
    assert site.status()["devices"] == {"east": "offline", "north": "online"}
    assert Path("east/device.key").stat().st_mode & 0o777 == 0o600
