"""Prints the dependencies that the images need."""

import re
import tomllib
from pathlib import Path

# Only the attacks and a notebook's tables import these. A device does as much as a server: it
# accounts for its privacy, selects and summarises its data, and computes metrics.
_UNUSED = frozenset({"optuna", "pandas", "scikit-image"})
LEFT_OUT = {"server": _UNUSED, "device": _UNUSED}


def requirements(project: Path) -> list[str]:
    """One environment serves both images, so it lacks only what both leave out."""
    left_out = frozenset.intersection(*LEFT_OUT.values())
    lines = tomllib.loads(project.read_text())["project"]["dependencies"]
    return [line for line in lines if re.split(r"[^\w.-]", line)[0] not in left_out]


if __name__ == "__main__":
    print(*requirements(Path("pyproject.toml")), sep="\n")
