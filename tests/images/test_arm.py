"""Training on emulated Raspberry Pis, with aarch64's Python and wheels, gives x86's model.

QEMU refuses the instructions that the processor lacks, as PyTorch 2.10 finds on a Pi 4. It shows
neither a board's speed and memory nor the faults that its weaker ordering of memory could cause.
"""

import os
import platform
import runpy
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from deployments import NEEDS_NGINX, free_port
from support import COMMAND, REPOSITORY, assert_agree, invoke, sets

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("arm")]

ENVIRONMENT = REPOSITORY / ".venv-arm64"
PYTHON, GLIBC = "3.11", 28
# Each board's processor: QEMU's name, the register MIDR_EL1, and the features that Linux lists.
BOARDS = {
    "pi-4": ("cortex-a72", 0x410FD083, "fp asimd evtstrm crc32 cpuid"),
    "pi-5": (
        "cortex-a76",
        0x414FD0B1,
        "fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc "
        "dcpop asimddp",
    ),
}
PIP = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"]


@pytest.fixture(scope="module")
def environment(is_offline):
    """The images' packages for aarch64. They are kept until the requirements change."""
    tools = shutil.which("qemu-aarch64-static") and shutil.which("micromamba")
    if not tools or platform.machine() != "x86_64":
        pytest.skip("needs x86, micromamba, and Debian's qemu-user-static")
    listed = runpy.run_path(REPOSITORY / "docker/requirements.py")["requirements"]
    constraints = (REPOSITORY / "constraints.txt").read_text()
    requirements = "\n".join([*listed(REPOSITORY / "pyproject.toml", "server"), constraints])
    installed = ENVIRONMENT / "installed.txt"
    if not installed.exists() or installed.read_text() != requirements:
        if is_offline:
            pytest.skip("the packages for aarch64 need a network: run this test with one first")
        shutil.rmtree(ENVIRONMENT, ignore_errors=True)
        conda = ["micromamba", "create", "--quiet", "--yes", f"--prefix={ENVIRONMENT}"]
        conda += ["--platform=linux-aarch64", "--override-channels", "--channel=conda-forge"]
        conda += [f"python={PYTHON}", "libstdcxx", f"sysroot_linux-aarch64=2.{GLIBC}"]
        subprocess.run(conda, check=True)
        (wanted := ENVIRONMENT / "wanted.txt").write_text(requirements)
        tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, GLIBC + 1))]
        options = [f"--platform={tag}_aarch64" for tag in tags]
        options += ["--only-binary=:all:", f"--python-version={PYTHON}"]
        options += [f"--target={ENVIRONMENT}/lib/python{PYTHON}/site-packages", "--upgrade"]
        subprocess.run([*PIP, *options, "--requirement", wanted], check=True)
        wanted.rename(installed)
    return ENVIRONMENT


@pytest.fixture(scope="module")
def fedsim_alone(tmp_path_factory):
    """A folder in which the working tree's fedsim is installed."""
    source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("installed")
    for folder in ("attacks", "fedsim", "games", "scenarios", "strategies"):
        shutil.copytree(REPOSITORY / folder, source / folder)
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / file, source)
    offline = "--no-deps", "--no-build-isolation", "--no-index"
    subprocess.run([*PIP, *offline, f"--target={target}", source], check=True)
    return target


@pytest.fixture
def fedsim_on(environment, fedsim_alone, tmp_path_factory):
    def command(board):
        processor, identity, features = BOARDS[board]
        root = tmp_path_factory.mktemp(board)
        for name in ("lib", "lib64"):
            (root / name).symlink_to(environment / "aarch64-conda-linux-gnu/sysroot" / name)
        describe_processors(root, identity, features)
        emulator = ["qemu-aarch64-static", "-L", root, "-cpu", processor]
        variables = ["-E", f"PYTHONPATH={fedsim_alone}", "-U", "PYTHONDONTWRITEBYTECODE"]
        variables += ["-E", f"LD_LIBRARY_PATH={environment}/lib"]  # wheels expect a libstdc++
        return [*emulator, *variables, environment / f"bin/python{PYTHON}", "-m", "fedsim"]

    return command


def describe_processors(root, identity, features):
    """QEMU would show the host's files, which the libraries misread, or crash on."""
    fields = {
        "Features": features,
        "CPU implementer": hex(identity >> 24),
        "CPU architecture": 8,
        "CPU variant": hex(identity >> 20 & 0xF),
        "CPU part": hex(identity >> 4 & 0xFFF),
        "CPU revision": identity & 0xF,
    }
    lines = "".join(f"{name}\t: {value}\n" for name, value in fields.items())
    cores = range(os.cpu_count())
    (root / "proc").mkdir()
    (root / "proc/cpuinfo").write_text("".join(f"processor\t: {core}\n{lines}\n" for core in cores))
    for core in cores:
        registers = root / f"sys/devices/system/cpu/cpu{core}/regs/identification"
        registers.mkdir(parents=True)
        (registers / "midr_el1").write_text(f"{identity:#018x}\n")


@pytest.mark.parametrize(
    ("board", "model", "backend"),
    [("pi-4", "mlp", "compiled"), ("pi-4", "cnn", "loop"), ("pi-5", "cnn", "compiled")],
)
def test_a_simulation_gives_the_model_of_the_loop_on_x86(fedsim_on, run, board, model, backend):
    keys = {"rounds": 2, "strategy.name": "fedavg", "client.epochs": 1}
    keys |= {"model.name": model, "runtime.backend": backend}
    subprocess.run([*fedsim_on(board), "run", "demo", *sets(keys), "--out=arm"], check=True)
    # Among the cnn's many ReLUs, rounding switches one or two, which moves their weights by 1e-5.
    tolerance = 1e-4 if model == "cnn" else 1e-6
    assert_agree("arm", run(keys | {"runtime.backend": "loop"}, "demo").folder, tolerance)


@contextmanager
def running(*command):
    with subprocess.Popen(command) as process:
        try:
            yield
        finally:
            process.terminate()


@NEEDS_NGINX
def test_a_pi_4_and_an_x86_device_train_together_under_secure_aggregation(fedsim_on, run):
    keys = {"rounds": 2, "partition.clients": 2, "strategy.name": "fedavg", "client.epochs": 1}
    keys["server.secure_aggregation"] = True
    where = f"--server=localhost:{free_port()}", "--devices=pi,x86", "--out=out"
    assert invoke("deploy", "init", "demo", *where, *sets(keys)).exit_code == 0
    with ExitStack() as stack:
        stack.enter_context(running(*COMMAND, "deploy", "serve", "out/server"))
        stack.enter_context(running(*COMMAND, "deploy", "join", "out/devices/x86"))
        stack.enter_context(running(*fedsim_on("pi-4"), "deploy", "join", "out/devices/pi"))
        submit = *COMMAND, "deploy", "submit", "out/server", "--name=job"
        subprocess.run(submit, check=True, timeout=1200)
    assert_agree(Path("out/server/runs/job"), run(keys, "demo").folder)
