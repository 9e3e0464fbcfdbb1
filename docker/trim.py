"""Deletes from this Python's environment what running fedsim never reads.

It is for the images' build, where check.py then tries what is left.
"""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

# Named, since a package that a user adds may read such files.
_WITH_SOURCES = "matplotlib", "networkx", "numpy", "pyarrow", "scipy", "sklearn", "sympy", "torch"
_SOURCES = "tests", "include", "*.a", "*.pxd", "*.pyi", "*.pyx"
_UNUSED = (
    "torch/bin/*",
    "torch/lib/*_test.so",
    "torch/share",
    "torch/test",
    "pyarrow/src",
    "pyarrow/*flight*",  # a protocol for remote calls
    # Cloud storage. pyarrow.fs does without the file systems that fail to import.
    "pyarrow/libarrow_azure.*",
    "pyarrow/libarrow_gcs.*",
    "pyarrow/libarrow_s3.*",
    "../../../bin/uv",  # Flower installs apps' dependencies with it, which fedsim turns off
    "../../../bin/uvx",
)
_NEEDED = {"torch_shm_manager"}  # PyTorch looks for it when it is imported


def delete_unused(packages: Path) -> None:
    sources = [f"{package}/**/{pattern}" for package in _WITH_SOURCES for pattern in _SOURCES]
    for pattern in (*_UNUSED, *sources):
        for path in list(packages.glob(pattern)):
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name not in _NEEDED:
                path.unlink(missing_ok=True)


def strip_symbols(library: Path) -> None:
    """Unless that would change its segments: strip damages some that patchelf has edited."""
    stripped = library.with_name(f"{library.name}.stripped")
    failed = subprocess.call(["strip", "-o", stripped, library], stderr=subprocess.DEVNULL)
    if not failed and _segments(stripped) == _segments(library):
        stripped.replace(library)
    stripped.unlink(missing_ok=True)


def _segments(library: Path) -> list[str]:
    command = ["readelf", "--segments", "--wide", str(library)]
    lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    return [line for line in lines if line.split()[:1] in (["LOAD"], ["DYNAMIC"])]


def main() -> None:
    if sys.prefix != "/opt/fedsim":
        sys.exit("This deletes files of installed packages. It is only for the images' build.")
    packages = Path(sysconfig.get_path("platlib"))
    delete_unused(packages)
    for library in list(packages.rglob("*.so*")):
        # NVIDIA's licence allows its libraries to be passed on only as they are.
        if library.is_file() and "nvidia" not in library.parts:
            strip_symbols(library)


if __name__ == "__main__":
    main()
