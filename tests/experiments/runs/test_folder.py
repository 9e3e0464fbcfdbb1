import json
import tomllib
from pathlib import Path

import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits
from support import weights
from torch import nn

import fedsim


@pytest.mark.pictures
def test_a_run_folder_holds_the_promised_files(run):
    result = run({"rounds": 3})
    summary = json.loads((result.folder / "summary.json").read_text())
    rows = [json.loads(line) for line in (result.folder / "metrics.jsonl").read_text().splitlines()]
    assert (summary, rows) == (result.summary, result.metrics)
    assert (summary["status"], summary["rounds"], summary["local_epochs"]) == ("completed", 3, 30)
    assert summary["test_accuracy"] == rows[-1]["test_accuracy"]
    assert summary["versions"]["torch"] == torch.__version__
    assert {"round", "seconds", "local_epochs", "test_loss", "test_accuracy"} <= set(rows[0])
    scenario = tomllib.loads((result.folder / "scenario.toml").read_text())
    assert (scenario["client"]["lr"], scenario["model"]["hidden"]) == (0.05, [64])
    with Image.open(result.folder / "curves.png") as picture:
        assert len(picture.getcolors(2**24)) > 20


def test_the_saved_model_and_its_scaling_work_in_plain_pytorch(run):
    result = run({"rounds": 3, "data.test_fraction": 0})
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    model.load_state_dict(weights(result.folder))
    scaling = json.loads((result.folder / "run.json").read_text())["data"]["input_scaling"]
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    outputs = model(
        ((pixels / scaling["divisor"] - scaling["mean"][0]) / scaling["std"][0]).float()
    )
    accuracy = (outputs.argmax(dim=1) == labels).double().mean().item()
    assert result.summary["train_accuracy"] == pytest.approx(accuracy)
    loss = nn.functional.cross_entropy(outputs, labels).item()
    assert result.summary["train_loss"] == pytest.approx(loss, rel=1e-5)


def test_nothing_is_overwritten(run):
    taken = run({"rounds": 1}).folder
    Path("notes").mkdir()
    Path("notes/todo.txt").write_text("mine")
    for out in (taken, "notes", "notes/todo.txt"):
        with pytest.raises(fedsim.InputError, match="nothing is overwritten"):
            run(out=out)
    assert [path.read_text() for path in Path("notes").iterdir()] == ["mine"]


def test_runs_without_a_folder_each_get_their_own():
    first, second = (fedsim.run({"rounds": 1}, quiet=True).folder for _ in range(2))
    assert first != second
    assert first.parent == second.parent == Path("runs")


def test_a_refused_scenario_leaves_no_folder(run):
    with pytest.raises(fedsim.InputError):
        run({"partition.clients": 10_000}, out="out")
    assert not Path("out").exists()


def test_a_later_format_is_refused(run):
    folder = run({"rounds": 1}).folder
    (folder / "run.json").write_text('{"format": 99}')
    with pytest.raises(fedsim.InputError, match=r"format 99.*Upgrade"):
        fedsim.resume(folder)


def test_the_manifest_names_each_clients_site(run):
    rows = [f"{n % 7},{'Ulm' if n < 40 else 'Bonn'},{n % 2}" for n in range(60)]
    Path("t.csv").write_text("\n".join(["x,site,y", *rows]))
    keys = {"rounds": 1, "data.name": "table", "data.path": "t.csv", "data.test_fraction": 0}
    folder = run(keys | {"partition.kind": "column", "partition.column": "site"}).folder
    sites = json.loads((folder / "run.json").read_text())["sites"]
    sizes = json.loads((folder / "population.json").read_text())["samples"]
    assert dict(zip(sites, sizes, strict=True)) == {"Bonn": 20, "Ulm": 40}
