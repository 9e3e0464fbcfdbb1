"""A user's project: a scenario, code in several files, a table and a graph."""

from pathlib import Path

from fedsim.core.notices import collected_notices
from fedsim.experiments.sweeps.sweep import Sweep

FILES = {
    "study.toml": (
        'rounds = 2\ndata = {name = "table", path = "t.csv"}\npartition.clients = 3\n'
        'model.name = "net.py:network"\nruntime.workers = 1\n'
    ),
    "net.py": (
        "from torch import nn\nfrom parts import WIDTH\n\n"
        "def network():\n    from lazy_parts import ACTIVATION\n"
        "    return nn.Sequential(nn.Linear(2, WIDTH), ACTIVATION, nn.Linear(WIDTH, 2))\n"
    ),
    "parts.py": "WIDTH = 4\n",
    "lazy_parts.py": "from torch import nn\nACTIVATION = nn.Tanh()\n",
    "t.csv": "x,y,label\n" + "".join(f"{n}.5,{n % 7}.25,{'ab'[n % 2]}\n" for n in range(20)),
    "edges.csv": "0,1\n1,2\n",
}


def write_project(name="project"):
    Path(name).mkdir()
    for file, text in FILES.items():
        Path(name, file).write_text(text)
    return Path(name)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def swept(project, keys=None, out="grid", meanwhile=lambda: None):
    """Each cell's error, and the notices. `meanwhile` runs once the sweep has begun."""
    source, keys = str(project / "study.toml"), {"sweep.seeds": 2} | (keys or {})
    with collected_notices() as notices, Sweep.planned(source, keys, project / out) as sweep:
        meanwhile()
        return [cell.error for cell in sweep.run().cells], " ".join(notices)
