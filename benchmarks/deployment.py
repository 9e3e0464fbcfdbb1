"""Seconds a round, and a device's memory, with a server and two devices on loopback."""

import subprocess
import sys
import tempfile

import psutil
from timing import header, row, timed

DEPLOY = [sys.executable, "-m", "fedsim", "deploy"]

with tempfile.TemporaryDirectory() as folder:
    small = ["--set=strategy.name=fedavg", "--set=client.epochs=1", "--set=rounds=15"]
    where = ["--server=localhost", "--devices=2", f"--out={folder}/out"]
    subprocess.run([*DEPLOY, "init", "demo", *small, *where], check=True, capture_output=True)
    commands = [("serve", "server"), ("join", "devices/device-0"), ("join", "devices/device-1")]
    started = [
        subprocess.Popen([*DEPLOY, command, f"{folder}/out/{bundle}"], stderr=subprocess.DEVNULL)
        for command, bundle in commands
    ]
    try:
        run = timed([*DEPLOY, "submit", f"{folder}/out/server"])
        device = psutil.Process(started[1].pid)
        resident = sum(p.memory_info().rss for p in (device, *device.children(recursive=True)))
    finally:
        for process in started:
            process.terminate()
        for process in started:
            process.wait()
header("Seconds a round", "A device's resident GB")
row(run.seconds(), resident / 1e9)
