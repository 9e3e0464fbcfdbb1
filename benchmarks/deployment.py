"""What a deployment costs, with the server and all its devices on loopback.

Name any of `round`, `fleet`, `memory` and `idle` to measure only those.
"""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
from timing import header, row

DEPLOY = [sys.executable, "-m", "fedsim", "deploy"]
LIGHT = [sys.executable, str(Path(__file__).with_name("light_devices.py"))]
PORT = 8443
PLAIN = {"strategy.name": "fedavg", "client.epochs": 1, "partition.kind": "iid"}
PACKET_HEADERS = 52  # bytes of IPv4, and of TCP with timestamps
MONTH = 30 * 86400


def deploy(*words):
    return subprocess.run([*DEPLOY, *map(str, words)], check=True, capture_output=True).stdout


@contextmanager
def deployment(devices, keys, light=False):
    """The server's bundle, its process, and those of the devices, once all are online."""
    with tempfile.TemporaryDirectory() as folder:
        out, keys = Path(folder, "out"), PLAIN | {"server.clients_per_round": devices} | keys
        settings = [f"--set={key}={json.dumps(value)}" for key, value in keys.items()]
        where = [f"--server=localhost:{PORT}", f"--devices={devices}", f"--out={out}"]
        deploy("init", "demo", *settings, *where)
        bundles = sorted((out / "devices").iterdir())
        joins = [[*LIGHT, *bundles]] if light else [[*DEPLOY, "join", own] for own in bundles]
        commands = [[*DEPLOY, "serve", out / "server"], *joins]
        started = [psutil.Popen(command, stderr=subprocess.DEVNULL) for command in commands]
        try:
            while "offline" in json.loads(deploy("status", out, "--json"))["devices"].values():
                time.sleep(2)
            yield out / "server", started[0], started[1:]
        finally:
            for process in started:
                process.kill()
                process.wait()


def cpu_seconds(process):
    return sum(sum(own.cpu_times()[:2]) for own in (process, *process.children(recursive=True)))


def rounds(bundle, server, count):
    """For each round after the second: its seconds, and those of the server's and nginx's CPU."""
    deploy("submit", bundle, f"--set=rounds={count + 3}", "--name=timed", "--detach")
    metrics, marks = bundle / "runs/timed/metrics.jsonl", []
    for wanted in (2, count + 2):
        while (done := metrics.read_text().count("\n") if metrics.exists() else 0) < wanted:
            time.sleep(0.05)
        marks.append((done, time.perf_counter(), cpu_seconds(server)))
    done, seconds, cpu = (last - first for first, last in zip(*marks, strict=True))
    cohorts = {json.loads(line)["cohort"] for line in metrics.read_text().splitlines()[:-1]}
    assert len(cohorts) == 1, cohorts
    return seconds / done, cpu / done


def round_of_two():
    header("Seconds a round, two real devices")
    with deployment(2, {}) as (bundle, server, _):
        row(rounds(bundle, server, 100)[0])


def fleet():
    header("Light devices", "Seconds a round", "The server's CPU seconds a round", "Its GB")
    for devices, count in ((30, 30), (150, 10), (1000, 4)):
        with deployment(devices, {"server.quorum": devices}, light=True) as (bundle, server, _):
            row(devices, *rounds(bundle, server, count), server.memory_info().rss / 1e9)


def memory():
    header("Weights", "Seconds a round", "A device's peak resident MB")
    with deployment(2, {"model.hidden": [960, 960]}) as (bundle, server, devices):
        seconds, _ = rounds(bundle, server, 10)
        status = [Path(f"/proc/{device.pid}/status").read_text() for device in devices]
        peak = statistics.mean(int(re.search(r"VmHWM:\s*(\d+)", own)[1]) for own in status)
        row("994,570", seconds, round(peak * 1024 / 1e6))


def idle(seconds=300):
    """By the kernel's counts for the device's one connection, in both directions."""

    def carried():
        sockets = ["ss", "--tcp", "--info", "--no-header", f"dport = :{PORT}"]
        text = subprocess.run(sockets, check=True, capture_output=True, text=True).stdout
        payload = sum(map(int, re.findall(r"\bbytes_(?:sent|received):(\d+)", text)))
        packets = sum(map(int, re.findall(r"\bsegs_(?:out|in):(\d+)", text)))
        return payload + PACKET_HEADERS * packets

    header("An idle device's GB a month")
    with deployment(1, {}):
        time.sleep(5)
        before = carried()
        time.sleep(seconds)
        row((carried() - before) / seconds * MONTH / 1e9)


MEASURES = {"round": round_of_two, "fleet": fleet, "memory": memory, "idle": idle}
for name in sys.argv[1:] or MEASURES:
    MEASURES[name]()
