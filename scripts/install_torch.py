"""Install PyTorch's CPU build into this Python's environment, where that is the better one.

On Linux the ordinary package index has only the CUDA build, which is several gigabytes larger. With
an NVIDIA GPU, on another system, or where no CPU build can be had, this installs nothing, and pip
takes the ordinary build together with fedsim. PyTorch's version is that of constraints.txt.

An image is built for another machine than this one, and so names its build with --build.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path


def succeeds(*command: str) -> bool:
    """The command's errors are not shown, since there is another way to try."""
    patience = {"UV_HTTP_RETRIES": "0", "UV_HTTP_CONNECT_TIMEOUT": "10"}
    return not subprocess.call(command, stderr=subprocess.DEVNULL, env=patience | os.environ)


def has_nvidia_gpu() -> bool:
    return bool(shutil.which("nvidia-smi")) and succeeds("nvidia-smi", "--list-gpus")


def install_cpu_build(requirement: str) -> bool:
    """From the places that pip is set up with, or else from PyTorch's own index, which uv knows."""
    pip, uv = (
        (sys.executable, "-m", "pip", "install"),
        (sys.executable, "-m", "uv", "pip", "install"),
    )
    if succeeds(*pip, "--no-deps", f"{requirement}+cpu"):
        return True
    print("Looking for it on PyTorch's own index.", flush=True)
    options = "--no-deps", "--torch-backend=cpu", f"--python={sys.executable}"
    return succeeds(*pip, "uv") and succeeds(*uv, *options, requirement)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", choices=["cpu", "cuda"], help="default: as suits this machine")
    build = parser.parse_args().build
    if build == "cuda" or sys.platform != "linux":
        return
    if build is None:
        if find_spec("torch") or has_nvidia_gpu():
            return
        print("There is no NVIDIA GPU, so PyTorch's CPU build will do.", flush=True)
    constraints = (Path(__file__).parents[1] / "constraints.txt").read_text()
    (requirement,) = re.findall(r"(?m)^torch==\S+", constraints)
    if install_cpu_build(requirement):
        return
    if build == "cpu":
        sys.exit(
            f"No CPU build of {requirement} can be had, from pip's sources or PyTorch's own index. "
            "Name an index that has one with --build-arg TORCH_INDEX=URL, or take the CUDA build, "
            "which is gigabytes larger, with --build-arg TORCH=cuda."
        )
    print("No CPU build can be had. The CUDA build works too, but takes about 5 GB.", flush=True)


if __name__ == "__main__":
    main()
