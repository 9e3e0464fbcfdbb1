"""Whose code a run folder may run, and what a resume does with files and objects that changed."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from fedsim.attacks import attack, infer_membership
from fedsim.strategies.fedavg import FedAvg
from fedsim.strategies.fedprox import FedProx
from projects import edit, swept, write_project
from support import assert_identical, blobs, invoke
from torch import nn

import fedsim
from fedsim.core import user_code
from fedsim.deploy.server_bundle import ServerBundle
from fedsim.experiments.run_folder import RunFolder

RECORD = {"record.clients": [0], "record.truth": True}
TRACE = "\nopen('executed', 'w').close()\n"
REFUSAL = "--trust-code"


@pytest.fixture(autouse=True)
def become(monkeypatch, tmp_path):
    """Go on as the user of that name, in a new process."""

    def become(user):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "homes" / user))
        user_code.forget(tmp_path)
        Path("executed").unlink(missing_ok=True)

    become("ann")
    return become


@pytest.fixture
def project(run):
    """Ann's, with a stopped run. Its model's file leaves a trace when it is run."""
    project = write_project()
    edit(project / "net.py", "\n\n", TRACE)
    (project / "plots.py").write_text("")
    run(RECORD, project / "study.toml", out=project / "run", stop_after=1)
    return project


def rewrite_scenario(folder, **sections):
    run = RunFolder(Path(folder))
    stored = run.read_scenario()
    run.write_scenario(stored | {k: stored.get(k, {}) | v for k, v in sections.items()})


def test_no_command_or_function_runs_the_code_of_somebody_elses_folder(project, become):
    become("bob")
    folder, scenario = "project/run", "project/run/scenario.toml"
    for command in (
        ["resume", folder],
        ["predict", folder, "project/t.csv"],
        ["export", folder],
        ["attack", folder],
        ["attack", scenario],
        ["membership", folder],
        ["run", scenario],
        ["run", scenario, "--dry-run"],
        ["sweep", scenario],
        ["audit", scenario],
        ["game", scenario],
        ["deploy", "init", scenario, "--server=localhost"],
        ["deploy", "summarise", scenario],
    ):
        result = invoke(*command)
        assert (result.exit_code, REFUSAL in result.stderr) == (2, True), command
        assert REFUSAL in invoke(*command, "--help").stdout, command
    for function in (fedsim.resume, fedsim.load_model, attack, infer_membership):
        with pytest.raises(fedsim.InputError, match=REFUSAL):
            function(folder)
    for function in (fedsim.run, fedsim.sweep):
        with pytest.raises(fedsim.InputError, match=REFUSAL):
            function(scenario)
    assert not Path("executed").exists()


def test_trust_is_given_once_and_only_to_the_code_as_it_was(project, become):
    become("bob")
    assert invoke("predict", "project/run", "project/t.csv", "--trust-code").exit_code == 0
    assert fedsim.load_model("project/run")[0].out_features == 4
    edit(project / "lazy_parts.py", "Tanh", "ReLU")
    with pytest.raises(fedsim.InputError, match=REFUSAL):
        fedsim.load_model("project/run", accept_changes=True)


def test_a_run_that_one_resumes_with_the_flag_becomes_ones_own(project, become):
    become("bob")
    fedsim.resume("project/run", trust_code=True, quiet=True)
    edit(project / "lazy_parts.py", "Tanh", "ReLU")
    assert isinstance(fedsim.load_model("project/run", accept_changes=True)[1], nn.ReLU)


def test_a_file_that_the_caller_names_needs_no_trust(project, become):
    become("bob")
    arguments = ["project/run", "project/t.csv", "--model=project/net.py:network"]
    assert invoke("predict", *arguments).exit_code == 0


def test_a_folder_that_names_no_code_needs_no_trust_unless_it_names_a_cluster(run, become):
    run({"rounds": 2}, out="run", stop_after=1)
    become("bob")
    rewrite_scenario("run", runtime={"kind": "ray", "address": "ray://refused-before-any-call"})
    with pytest.raises(fedsim.InputError, match="would join the Ray cluster at ray://"):
        fedsim.resume("run")
    with pytest.raises(fedsim.InputError, match="does not work through Ray Client"):
        fedsim.resume("run", trust_code=True)
    assert fedsim.resume("run", overrides={"runtime.kind": "local"}, quiet=True).summary


@pytest.mark.parametrize(
    "sections",
    [
        {"model": {"name": "theirs.py:f"}},
        {"model": {"loss": "theirs.py:f"}},
        {"model": {"metrics": "theirs.py:f"}},
        {"data": {"name": "theirs.py:f"}},
        {"data": {"augment": "theirs.py:f"}},
        {"strategy": {"name": "theirs.py:f"}},
        {"sweep": {"over": {"model.name": ["mlp", "theirs.py:f"]}}},
        {"sweep": {"variants": {"A": {"runtime": {"kind": "ray", "address": "ray://none"}}}}},
        {"flower_app": {"path": "."}},
        {"flower_app": {}},
    ],
)
def test_every_key_that_names_code_is_seen(sections):
    Path("run").mkdir()
    for name, text in (("run.json", "{}"), ("scenario.toml", ""), ("theirs.py", TRACE)):
        Path("run", name).write_text(text)
    rewrite_scenario("run", **sections)
    with pytest.raises(fedsim.InputError, match=REFUSAL):
        fedsim.sweep("run/scenario.toml")
    assert not Path("executed").exists()


def test_a_run_folder_cannot_pose_as_a_flower_app(project):
    (project / "run/pyproject.toml").write_text("")
    with pytest.raises(fedsim.InputError, match=REFUSAL):
        fedsim.run(project / "run")


def test_a_folder_cannot_call_ones_own_file_in_another_way(project):
    stored = (project / "run/scenario.toml").read_text()
    for changed in ({"name": f"{project.resolve()}/net.py:open"}, {"argument": "theirs"}):
        (project / "run/scenario.toml").write_text(stored)
        rewrite_scenario(project / "run", model=changed)
        with pytest.raises(fedsim.InputError, match=REFUSAL):
            fedsim.load_model(project / "run")


def test_a_moved_project_stays_ones_own_and_a_copy_only_while_it_is_faithful(project, run):
    run({"rounds": 0}, project / "study.toml", out=project / "other")
    for transfer, place in ((shutil.copytree, Path("copy")), (shutil.move, Path("moved"))):
        transfer(project, place)
        fedsim.load_model(place / "run")
        edit(place / "lazy_parts.py", "Tanh", "ReLU")
    assert isinstance(fedsim.load_model("moved/other", accept_changes=True)[1], nn.ReLU)
    with pytest.raises(fedsim.InputError, match=REFUSAL):
        fedsim.load_model("copy/other", accept_changes=True)


@pytest.mark.parametrize("added", ["x-1.dist-info/entry_points.txt", "__pycache__/extra.py"])
def test_a_copy_that_adds_a_plugin_is_not_ones_own(added, project):
    file = Path(shutil.copytree(project, "copy"), added)
    file.parent.mkdir(exist_ok=True)
    file.write_text("")
    with pytest.raises(fedsim.InputError, match=REFUSAL):
        fedsim.load_model("copy/run")


@pytest.mark.parametrize(
    "file", ["net.py", "parts.py", "plots.py", "optional.py", "parts.so", "space/inner.pyc"]
)
def test_ones_own_project_that_comes_back_with_other_code_is_somebody_elses(file, project, become):
    returned = shutil.copytree(project, Path("returned"))
    (returned / file).parent.mkdir(exist_ok=True)
    with (returned / file).open("a") as code:
        code.write(TRACE)
    become("ann")
    with pytest.raises(fedsim.InputError, match=REFUSAL):
        fedsim.resume(returned / "run", accept_changes=True)
    assert not Path("executed").exists()


def test_ones_own_run_works_in_its_process_where_the_home_cannot_be_written(run, monkeypatch):
    Path("a-file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("a-file").resolve()))
    assert fedsim.load_model(run(scenario=write_project() / "study.toml").folder)


def test_a_sweep_continues_a_strangers_run_with_its_own_code_and_runtime(run, become):
    project = write_project()
    swept(project, {"sweep.seeds": 1})
    cell = run(
        {"seed": 1}, project / "study.toml", out=project / "grid/seed=1", stop_after=1
    ).folder
    (cell / "net.py").write_text(TRACE)
    their_model = {"name": f"{cell.resolve()}/net.py:network"}
    rewrite_scenario(cell, model=their_model, runtime={"kind": "ray", "address": "ray://none"})
    edit(cell / "scenario.toml", "[client]\n", "[client]\n#")  # as if a later release added a key
    become("bob")
    assert swept(project)[0] == [None, None]
    assert not Path("executed").exists()


def test_a_run_on_devices_is_queued_again_only_by_its_owner_and_unedited(run, become):
    project = write_project()
    for command in (
        ["init", project / "study.toml", "--server=localhost", "--split", "--out=site"],
        ["submit", "site/server", "--name=a", "--detach"],
        ["stop", "site/server/runs/a"],
    ):
        assert invoke("deploy", *command).exit_code == 0
    submission = ServerBundle(Path("site/server")).submission("a")
    begun = run(scenario=project / "study.toml", stop_after=1).folder
    for name in ("run.json", "scenario.toml"):
        shutil.copy(begun / name, submission.folder)
    edit(submission.scenario.with_name("parts.py"), "\n", "  # wide enough\n")

    def resume(*flags):
        return invoke("deploy", "resume", submission.folder, "--detach", *flags)

    assert "--accept-changes" in resume().stderr
    become("bob")
    assert REFUSAL in resume("--accept-changes").stderr
    assert not submission.queued.exists()
    assert resume("--accept-changes", "--trust-code").exit_code == 0
    assert "changes" in json.loads((submission.folder / "run.json").read_text())


def test_a_resume_with_an_edited_file_is_refused_and_changes_nothing(project):
    edit(project / "lazy_parts.py", "Tanh", "ReLU")
    before = {file: file.read_bytes() for file in (project / "run").glob("*.*")}
    refused = invoke("resume", project / "run")
    assert (refused.exit_code, "--accept-changes" in refused.stderr) == (2, True)
    assert {file: file.read_bytes() for file in before} == before
    assert invoke("resume", project / "run", "--accept-changes").exit_code == 0
    assert invoke("resume", project / "run", "--set=rounds=3").exit_code == 0


def network(activation=nn.Tanh):
    return nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), activation(), nn.Linear(4, 3))


class Halving(FedAvg):
    share: float = 0.5


SMALL = {"rounds": 2, "partition.clients": 2}


@pytest.mark.parametrize(
    ("argument", "first", "other"),
    [
        ("model", network(), network(nn.ReLU)),
        ("model", None, nn.Sequential(nn.Flatten(), nn.Linear(5, 64), nn.Tanh(), nn.Linear(64, 3))),
        ("loss", nn.CrossEntropyLoss(torch.ones(3)), nn.CrossEntropyLoss(torch.arange(3.0))),
        ("loss", None, nn.CrossEntropyLoss(label_smoothing=0.1)),
        ("strategy", FedProx(mu=1), FedProx(mu=2)),
        ("strategy", Halving(), Halving(share=0.25)),
        ("strategy", None, FedProx()),
    ],
)
def test_a_resume_with_another_object_must_be_accepted(argument, first, other, run):
    folder = run(SMALL, data=blobs(), stop_after=1, **{argument: first}).folder
    with pytest.raises(fedsim.InputError, match=f"the {argument} from Python changed"):
        fedsim.resume(folder, data=blobs(), **{argument: other})
    fedsim.resume(folder, data=blobs(), accept_changes=True, quiet=True, **{argument: other})
    assert json.loads((folder / "run.json").read_text())["changes"] == [
        {"after_round": 1, "files": [f"the {argument} from Python"]}
    ]


def test_objects_that_are_built_again_are_the_same_whatever_their_weights(run):
    def objects():
        return {"data": blobs(), "strategy": Halving(), "loss": nn.CrossEntropyLoss()}

    start = network()
    stopped = run(SMALL, model=start, stop_after=1, **objects()).folder
    fedsim.resume(stopped, model=network().eval(), quiet=True, **objects())
    assert_identical(stopped, run(SMALL, model=start, **objects()).folder)
