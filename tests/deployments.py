"""A real server and two real devices, on loopback."""

import json
import secrets
import shutil
import socket
import subprocess
import time
import tomllib
from contextlib import contextmanager, suppress

import httpx
import pytest
import tomli_w
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file
from support import COMMAND, blobs, checkpoint, invoke, sets

from fedsim.deploy import device_experiment
from fedsim.deploy.server_bundle import ServerBundle
from fedsim.experiments.run_folder import RunFolder
from fedsim.experiments.runs.request import Request, drafted
from fedsim.experiments.scenario.scenario import check_scenario
from fedsim.runtimes.superlink.apps import App

NEEDS_NGINX = pytest.mark.skipif(
    not shutil.which("nginx", path="/usr/sbin:/usr/bin"), reason="install nginx"
)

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


def free_port():
    """Below those that the system hands out by itself, as it might before this one is bound."""
    while True:
        port = secrets.choice(range(20_000, 32_768, 2))  # the next one is for the metrics
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def rounds_of(folder):
    return len(RunFolder(folder).read_metrics())


class Deployment:
    def __init__(self, root, network=NETWORK, scenario=SCENARIO, command=invoke):
        self.root, self.server, self.port = root, root / "out/server", free_port()
        self.processes, self.routes = {}, {}
        inputs, labels = blobs(50)
        rows = [[*map(str, x), "abc"[y]] for x, y in zip(inputs.tolist(), labels, strict=True)]
        sites = {"north": rows[:30], "south": [row for row in rows[30:] if row[-1] != "a"]}
        lines = [",".join([*row, site]) for site in NAMES for row in sites[site]]
        (root / "all.csv").write_text("\n".join(["v,w,x,y,z,kind,site", *lines]))
        (root / "network.py").write_text(network)
        (root / "study.toml").write_text(scenario)
        where = [f"--server=localhost:{self.port}", "--devices=south,north", f"--out={root}/out"]
        made = command("deploy", "init", root / "study.toml", *where)
        assert self.server.exists(), made.stderr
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
        command += [f"--server=localhost:{self.routes[name]}"] if name in self.routes else []
        with (self.root / f"{name}.log").open("a") as log:
            self.processes[name] = subprocess.Popen(command, cwd=folder, stderr=log)

    @contextmanager
    def running(self):
        try:
            for name in ("server", *NAMES):
                self.start(name)
            until(lambda: set(self.status()["devices"].values()) == {"online"})
            yield self
        finally:
            for process in self.processes.values():
                process.terminate()
            for process in self.processes.values():
                process.wait()

    def kill(self, name):
        self.processes[name].kill()
        self.processes[name].wait()

    def status(self):
        return json.loads(invoke("deploy", "status", self.server, "--json").stdout)

    def metrics(self):
        """Prometheus's samples, by their name and their device or run."""
        text = httpx.get(f"http://127.0.0.1:{self.port + 1}/metrics", trust_env=False).text
        samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
        return {(s.name, s.labels.get("device") or s.labels.get("run")): s for s in samples}

    def log(self, name):
        return (self.root / f"{name}.log").read_text()

    @contextmanager
    def terms(self, name, **changes):
        path = self.device(name) / "device.toml"
        before = path.read_text()
        path.write_text(tomli_w.dumps(tomllib.loads(before) | changes))
        try:
            yield
        finally:
            path.write_text(before)

    def restart(self, name):
        joins = self.log(name).count("Joined")
        self.kill(name)
        self.start(name)
        until(lambda: self.log(name).count("Joined") > joins)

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

    def begin(self, name, overrides, *more):
        self.trust(overrides)
        result, folder = self.submit(name, overrides, "--detach", *more)
        assert result.exit_code == 0, result.stderr
        return folder

    def wind_up(self, folder):
        """Give a run without an end two more rounds, and return its metrics."""
        invoke("deploy", "stop", folder)
        until(lambda: RunFolder(folder).status() == "stopped")
        invoke("deploy", "resume", folder, f"--rounds={rounds_of(folder) + 2}", "--detach")
        return self.finish(folder)

    def finish(self, folder):
        until(lambda: not (folder / "queued").exists())
        assert not (folder / "error.txt").exists(), (folder / "error.txt").read_text()
        return RunFolder(folder).read_metrics()

    def stall(self, name, folder, after_round):
        until(lambda: rounds_of(folder) >= after_round)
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
