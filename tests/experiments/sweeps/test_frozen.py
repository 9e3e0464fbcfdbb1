"""No edit, during a sweep or while it is stopped, mixes two experiments."""

import json
import shutil
from importlib import import_module
from pathlib import Path

import pytest
from projects import edit, swept, write_project
from support import assert_identical, invoke, sets

import fedsim
from fedsim.core import user_code
from fedsim.experiments.reports.study import Study
from fedsim.experiments.sweeps.jobs import Job

GRAPH = {
    "strategy.name": "isgd",
    "strategy.topology": "edge-list",
    "strategy.edges": "project/edges.csv",
}
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    "runtime",
    [
        {},
        pytest.param({"runtime.workers": 2}, marks=SLOW),
        pytest.param({"runtime.kind": "ray"}, marks=SLOW),
    ],
    ids=["in-process", "processes", "ray"],
)
def test_every_run_gets_the_files_as_they_were_at_the_start(runtime):
    project = write_project()
    swept(project, GRAPH, "undisturbed")

    def edit_everything():
        edit(project / "study.toml", "rounds = 2", "rounds = 3")
        edit(project / "parts.py", "4", "5")
        edit(project / "lazy_parts.py", "Tanh", "ReLU")
        edit(project / "edges.csv", "0,1", "0,2")
        edit(project / "net.py", "import nn", "import")

    assert swept(project, GRAPH | runtime, meanwhile=edit_everything)[0] == [None, None]
    for cell in ("seed=0", "seed=1"):
        assert_identical(project / "grid" / cell, project / "undisturbed" / cell)
        manifests = [
            (project / out / cell / "run.json").read_text() for out in ("grid", "undisturbed")
        ]
        assert manifests[0] == manifests[1]


@pytest.mark.parametrize("keys", [{}, {"sweep.seeds": 1, "sweep.over.client.lr": [0.1, 0.2]}])
def test_runs_are_refused_once_the_data_has_changed_and_go_on_when_it_is_back(keys, monkeypatch):
    project, run_job = write_project(), Job.run
    table = (project / "t.csv").read_text()

    def run_and_edit(job):
        run_job(job)
        (project / "t.csv").write_text(table + "9,9,a\n")

    with monkeypatch.context() as patch:
        patch.setattr(Job, "run", run_and_edit)
        first, second = swept(project, keys)[0]
    assert (first, "data has changed" in second) == (None, True)
    (project / "t.csv").write_text(table)
    assert swept(project, keys)[0] == [None, None]


def test_data_that_is_never_the_same_is_mentioned_and_not_refused():
    project = write_project()
    Path("drawn.py").write_text(
        "import numpy as np\n"
        "def data(): return np.random.default_rng().random((20, 2)), np.arange(20) % 2"
    )
    errors, said = swept(project, {"data.name": "drawn.py:data"})
    assert (errors, "different each time" in said) == ([None, None], True)


def stopped_sweep(project):
    swept(project, {"sweep.seeds": 1})
    shutil.rmtree(cell := project / "grid/seed=0")
    return fedsim.run(project / "study.toml", out=cell, stop_after=1, quiet=True).folder


def test_a_stopped_run_begins_again_after_an_edit_and_its_past_is_kept(run):
    cell = stopped_sweep(project := write_project())
    edit(project / "lazy_parts.py", "Tanh", "ReLU")
    assert "seed=0 begins again" in swept(project)[1]
    assert_identical(cell, run(scenario=project / "study.toml").folder)
    assert (project / "grid/superseded/seed=0/checkpoint.safetensors").exists()


def test_a_run_resumed_alone_after_an_edit_says_so_and_is_not_counted():
    cell = stopped_sweep(project := write_project())
    edit(project / "lazy_parts.py", "Tanh", "ReLU")
    assert fedsim.resume(cell, quiet=True, accept_changes=True).summary["status"] == "completed"
    assert json.loads((cell / "run.json").read_text())["changes"] == [
        {"after_round": 1, "files": [f"{project.resolve()}/net.py:network"]}
    ]
    assert Study.read(project / "grid").compared[0].counted == []
    with pytest.raises(fedsim.InputError, match=r"made before .*net\.py"):
        swept(project)


@pytest.mark.parametrize("is_imported_first", [False, True])
def test_an_edit_to_a_module_from_elsewhere_is_noticed(is_imported_first, monkeypatch):
    project, library = write_project(), Path("library").resolve()
    library.mkdir()
    (project / "parts.py").rename(library / "far_parts.py")
    edit(project / "net.py", "from parts", "from far_parts")
    user_code.forget(Path.cwd().parent)
    monkeypatch.syspath_prepend(library)
    if is_imported_first:  # as by the script that starts the sweep
        import_module("far_parts")
    swept(project, {"sweep.seeds": 1})
    edit(library / "far_parts.py", "4", "5")
    user_code.forget(Path.cwd())  # as in a new process
    monkeypatch.syspath_prepend(library)
    with pytest.raises(fedsim.InputError, match="the module far_parts changed"):
        swept(project)


def test_a_point_that_is_refused_is_not_offered_for_retrying():
    write_project()
    keys = sets({"data.validation_fraction": 0.2})
    result = invoke("sweep", "project/study.toml", "--tune=partition.clients=3,99", *keys)
    assert (result.exit_code, "were refused" in result.stderr) == (1, True)
    assert "retry" not in result.stderr
