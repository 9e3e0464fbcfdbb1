"""`python requirements.py device|server` prints the dependencies that this image needs."""

import re
import sys
import tomllib
from pathlib import Path

FOR_ATTACKS_AND_SIMULATION = {"optuna", "pandas", "scikit-image", "scikit-learn"}
LEFT_OUT = {
    "server": FOR_ATTACKS_AND_SIMULATION,
    "device": FOR_ATTACKS_AND_SIMULATION | {"dp-accounting", "matplotlib", "scipy", "torchdiffeq"},
}

if __name__ == "__main__":
    for line in tomllib.loads(Path("pyproject.toml").read_text())["project"]["dependencies"]:
        if re.split(r"[<>=]", line)[0] not in LEFT_OUT[sys.argv[1]]:
            print(line)
