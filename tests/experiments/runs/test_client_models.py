"""The model that serves a client is stored in one way for every method, and can be used."""

import csv
import io
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import blobs, by_client, invoke
from torch import nn
from torch.nn import functional

import fedsim

SITES = ["east", "north", "west <b>"]
TABLE = {"data.name": "table", "data.path": "t.csv", "data.target": "kind", "rounds": 3}
TABLE |= {"partition.kind": "column", "partition.column": "site", "model.hidden": [4]}
TABLE |= {"data.test_fraction": 0, "data.standardize": False}
INPUTS, LABELS = blobs(60)


@pytest.fixture
def table():
    """Each site has its own names for the classes, so no one model serves all."""
    rows = (
        [*x, (y + k // 20) % 3, SITES[k // 20]]
        for k, (x, y) in enumerate(zip(INPUTS.tolist(), LABELS.tolist(), strict=True))
    )
    with Path("t.csv").open("w") as file:
        csv.writer(file).writerows([[*"vwxyz", "kind", "site"], *rows])


def loss_at(site, module):
    rows = slice(20 * site, 20 * site + 20)
    return functional.cross_entropy(module(INPUTS[rows]), (LABELS[rows] + site) % 3).item()


@pytest.mark.parametrize("name", ["fedper", "fedrep", "ifca"])
def test_the_loaded_models_are_those_that_the_run_scored(name, table, run):
    result = run(TABLE | {"strategy.name": name})
    models = [fedsim.load_model(result.folder, client=site) for site in SITES]
    losses = [loss_at(site, module) for site, module in enumerate(models)]
    assert sum(losses) / 3 == pytest.approx(result.summary["train_loss"], rel=1e-4)
    assert json.loads((result.folder / "population.json").read_text())["site"] == SITES
    assert loss_at(1, fedsim.load_model(result.folder, client=1)) == losses[1]


def test_a_personal_model_is_that_of_a_plain_loop(run):
    inputs, targets = torch.randn(2, 8, 3).double(), torch.randint(2, (2, 8))
    model, keys = nn.Linear(3, 2).double(), {"rounds": 1, "client.batch_size": "full"}
    keys |= {"strategy.name": "fedavg-finetune", "client.lr": 0.5}
    keys |= {"data.test_fraction": 0, "partition.kind": "column"}
    folder = run(keys, model=model, data=by_client(list(inputs), list(targets))).folder
    shared, rows = (
        load_file(folder / name) for name in ("model.safetensors", "clients.safetensors")
    )
    for client in range(2):
        model.load_state_dict(shared)
        model.zero_grad()
        functional.cross_entropy(model(inputs[client]), targets[client]).backward()
        torch.testing.assert_close(rows["weight"][client], model.weight - 0.5 * model.weight.grad)


def test_predict_and_export_take_a_clients_model_and_never_an_untrained_head(table, run):
    folder = run(TABLE | {"strategy.name": "fedper", "rounds": 20}).folder
    for command in (["predict", folder, "t.csv"], ["export", folder, "--out=none"]):
        refused = invoke(*command)
        assert (refused.exit_code, "--client" in refused.stderr) == (2, True)
    assert "north" in invoke("predict", folder, "t.csv", "--client=nort").stderr
    module = fedsim.load_model(folder, client="north")
    rows = csv.DictReader(io.StringIO(invoke("predict", folder, "t.csv", "--client=north").stdout))
    assert [int(row["prediction"]) for row in rows] == module(INPUTS).argmax(1).tolist()
    assert invoke("export", folder, "--client=north", "--out=north").exit_code == 0
    exported = torch.export.load(next(Path("north").glob("*.pt2"))).module()
    assert exported(INPUTS)["prediction"].tolist() == module(INPUTS).argmax(1).tolist()


def test_dittos_models_without_a_pull_are_those_of_clients_that_train_alone(table, run):
    keys = TABLE | {"client.batch_size": "full"}
    ditto = run(keys | {"strategy.name": "ditto", "strategy.strength": 0}).folder
    alone = run(keys | {"strategy.name": "local-only"}).folder
    models = [fedsim.load_model(folder, client="north").state_dict() for folder in (ditto, alone)]
    torch.testing.assert_close(*models)


def test_a_resumed_run_renews_them(table, run):
    keys = TABLE | {"strategy.name": "ditto"}
    stopped = run(keys, stop_after=1).folder
    fedsim.resume(stopped, quiet=True)
    models = [load_file(folder / "clients.safetensors") for folder in (stopped, run(keys).folder)]
    torch.testing.assert_close(*models, rtol=0, atol=0)


def test_a_private_run_stores_no_personal_model(run):
    keys = {"strategy.name": "fedavg-finetune", "privacy.noise_multiplier": 1}
    folder = run(keys | {"rounds": 1}).folder
    with pytest.raises(fedsim.InputError, match="private run's data"):
        fedsim.load_model(folder, client=0)


@pytest.mark.pictures
def test_the_report_names_the_sites(table, run):
    folder = run(TABLE | {"strategy.name": "fedper"}).folder
    assert invoke("report", folder).exit_code == 0
    page = (folder / "report.html").read_text()
    assert ("north" in page, "west &lt;b&gt;" in page, "west <b>" in page) == (True, True, False)
