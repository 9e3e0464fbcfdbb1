"""`python requirements.py device|server` prints the dependencies that this image needs."""

import re
import sys
import tomllib
from pathlib import Path

FOR_ATTACKS_AND_NOTEBOOKS = {"optuna", "pandas", "scikit-image"}
# A device draws nothing, but otherwise does what a server does: it accounts for privacy, selects
# and summarises data, and computes metrics. tests/images compares this with fedsim's imports.
LEFT_OUT = {
    "server": FOR_ATTACKS_AND_NOTEBOOKS,
    "device": FOR_ATTACKS_AND_NOTEBOOKS | {"matplotlib"},
}


def requirements(project: Path, role: str) -> list[str]:
    lines = tomllib.loads(project.read_text())["project"]["dependencies"]
    return [line for line in lines if re.split(r"[^\w.-]", line)[0] not in LEFT_OUT[role]]


if __name__ == "__main__":
    print(*requirements(Path("pyproject.toml"), sys.argv[1]), sep="\n")
