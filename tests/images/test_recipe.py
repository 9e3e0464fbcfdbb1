"""What the images would hold and do, as far as that can be told without building them."""

import os
import re
import runpy
import signal
import subprocess
import sys
from importlib.metadata import packages_distributions, requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import REPOSITORY

DOCKER = REPOSITORY / "docker"
# No deployment reaches these imports.
UNREACHED = {
    "fedsim/experiments/reports/api.py": "pandas",  # for notebooks
    "fedsim/experiments/serving/standalone.py": "transformers",  # in an exported script
    "fedsim/runtimes/ray/": "ray",
}
# Only a server reaches these, when it draws.
DRAWING = (
    "fedsim/core/figures.py",
    "fedsim/core/styled_figure.py",
    "fedsim/experiments/pictures/",
    "fedsim/experiments/reports/",
    "fedsim/models/pictures/",
)


def installed_with(lines):
    """The distributions that pip would install for these requirements."""
    found, waiting = set(), [(Requirement(line), ()) for line in lines]
    while waiting:
        wanted, extras = waiting.pop()
        applies = not wanted.marker or any(
            wanted.marker.evaluate({"extra": extra}) for extra in ("", *extras)
        )
        if applies and (key := (canonicalize_name(wanted.name), *wanted.extras)) not in found:
            found.add(key)
            waiting += [(Requirement(line), wanted.extras) for line in requires(wanted.name) or ()]
    return {name for name, *_ in found}


@pytest.mark.parametrize("role", ["server", "device"])
def test_an_image_holds_whatever_fedsim_imports_outside_its_attacks(role):
    unreached = UNREACHED | (dict.fromkeys(DRAWING, "matplotlib") if role == "device" else {})
    requirements = runpy.run_path(DOCKER / "requirements.py")["requirements"]
    imported_modules = runpy.run_path(DOCKER / "check.py")["imported_modules"]
    installed = installed_with(requirements(REPOSITORY / "pyproject.toml", role))
    available = {"fedsim", *sys.stdlib_module_names} | {
        module
        for module, sources in packages_distributions().items()
        if installed & set(map(canonicalize_name, sources))
    }
    missing = set()
    for folder in ("fedsim", "games", "scenarios", "strategies"):
        for file in (REPOSITORY / folder).rglob("*.py"):
            name = file.relative_to(REPOSITORY).as_posix()
            needed = {module.partition(".")[0] for module in imported_modules(file)}
            needed -= {module for place, module in unreached.items() if name.startswith(place)}
            # A package may also be read as files, as the digits are.
            read = set(re.findall(r'distribution\("([\w-]+)"\)', file.read_text()))
            missing |= {(name, package) for package in (needed - available) | (read - installed)}
    assert missing == set()


class TestChoiceOfPyTorch:
    @pytest.fixture
    def install(self, monkeypatch):
        """Runs the script where only commands with a given word succeed, and returns those run."""

        def install(build, working):
            commands = []

            def call(command, **_):
                commands.append(" ".join(command))
                return working not in commands[-1]

            monkeypatch.setattr(subprocess, "call", call)
            monkeypatch.setattr(sys, "argv", ["install_torch.py", f"--build={build}"])
            monkeypatch.setattr(sys, "platform", "linux")
            runpy.run_path(REPOSITORY / "scripts/install_torch.py", run_name="__main__")
            return commands

        return install

    def test_the_cpu_build_comes_from_pips_sources_or_else_from_pytorchs(self, install):
        (command,) = install("cpu", working="+cpu")
        assert re.search(r"pip install --no-deps torch==[\d.]+\+cpu$", command)
        assert "--torch-backend=cpu" in install("cpu", working=" uv")[-1]

    def test_cuda_is_never_taken_unasked(self, install):
        with pytest.raises(SystemExit, match=r"No CPU build .* TORCH=cuda"):
            install("cpu", working="nothing at all")
        assert install("cuda", working="") == []


class TestEntrypoint:
    @pytest.fixture
    def start(self, tmp_path):
        """Starts it over a stand-in for fedsim, and returns once that has printed its arguments."""
        started = []

        def start(script, *arguments):
            Path("fedsim").write_text(f'#!/bin/sh\ntrap "exit 0" TERM\necho "$@"\n{script}\n')
            Path("fedsim").chmod(0o755)
            process = subprocess.Popen(
                ["sh", DOCKER / "entrypoint.sh", *arguments],
                env={"PATH": f"{tmp_path}:{os.environ['PATH']}"},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                # A suite that runs in the background inherits an ignored SIGINT.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
            started.append(process)
            assert process.stdout.readline() == f"deploy {' '.join(arguments)}\n"
            return process

        yield start
        for process in started:
            process.terminate()
            process.communicate(timeout=60)  # which also shows that no child is left

    @pytest.mark.parametrize(("command", "status"), [("join", 0), ("join", 1), ("status", 3)])
    def test_it_ends_as_fedsim_does(self, start, command, status):
        assert start(f"exit {status}", command, "/bundle").wait(60) == status

    @pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
    def test_a_device_that_is_told_to_stop_ends_in_its_own_way(self, start, stop):
        process = start("while :; do sleep 0.05; done", "join", "/bundle")
        process.send_signal(stop)
        assert process.wait(60) == 0

    def test_a_revoked_device_gives_docker_no_exit_to_restart(self, start):
        process = start("exit 3", "join", "/bundle")
        assert "stays stopped" in process.stdout.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.2)
        process.terminate()
        assert process.wait(60) == 3
