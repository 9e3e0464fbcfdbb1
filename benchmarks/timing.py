"""Timing a command from outside, by the lines in which it says that a round is done."""

import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass
class Timed:
    moments: list
    """When each round ended, in seconds since the command began."""
    memory: list
    """Pairs of a moment and the GB of all its processes, shared pages counted once."""
    output: str
    log: str = ""
    metrics: list = None
    """The lines of a fedsim run's metrics."""

    def seconds(self, without_last=False):
        """The mean of the rounds after the first. In the last, fedsim evaluates."""
        moments = self.moments[:-1] if without_last else self.moments
        return (moments[-1] - moments[0]) / (len(moments) - 1)

    @property
    def peak(self):
        return max(used for _, used in self.memory)

    @property
    def accuracy(self):
        return float(re.search(r"test accuracy\s+([\d.]+)", self.output)[1])

    @property
    def loss(self):
        return float(re.search(r"loss\s+(\S+)", self.output)[1])

    @property
    def epochs(self):
        return int(re.search(r"local epochs\s+([\d,]+)", self.output)[1].replace(",", ""))


def gigabytes(process):
    total = 0
    with suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                total += member.memory_full_info().pss
    return total / 1e9


def timed(command, environment=None):
    result, log, started = Timed([], [], ""), [], time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=output,
            stderr=subprocess.PIPE,
            text=True,
            env=environment,
        )

        def watch(root):
            while process.poll() is None:
                result.memory.append((time.perf_counter() - started, gigabytes(root)))
                time.sleep(1)

        threading.Thread(target=watch, args=(psutil.Process(process.pid),), daemon=True).start()
        for line in process.stderr:
            log.append(line)
            if line.startswith("round "):
                result.moments.append(time.perf_counter() - started)
        if process.wait():
            sys.exit("".join(log[-30:]))
        output.seek(0)
        result.output, result.log = output.read(), "".join(log)
    return result


def fedsim_run(scenario, keys, environment=None):
    with tempfile.TemporaryDirectory() as out:
        settings = [f"--set={key}={json.dumps(value)}" for key, value in keys.items()]
        command = [sys.executable, "-m", "fedsim", "run", scenario, "--out", out, *settings]
        run = timed(command, environment)
        run.metrics = list(map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines()))
        return run


def in_turns(contenders, turns=3):
    """Each one's results. They take turns, so that a neighbour's burst does not hit one alone."""
    results = {name: [] for name in contenders}
    for _ in range(turns):
        for name, measure in contenders.items():
            results[name].append(measure())
    return results


def row(*cells):
    print(
        "|",
        " | ".join(f"{c:#.3g}" if isinstance(c, float) else str(c) for c in cells),
        "|",
        flush=True,
    )


def header(*names):
    print()
    row(*names)
    print("|---" * len(names) + "|")
