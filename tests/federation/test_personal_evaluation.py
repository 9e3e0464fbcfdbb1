"""Clients' own test parts, and the metrics, tables and pictures of them."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import QUADRATIC, Point, assert_identical, invoke, quadratics, sets

import fedsim
from fedsim.data.client_splits import hold_out_by_client
from fedsim.data.dataset import Dataset
from fedsim.data.samples import Samples
from fedsim.experiments.runs.experiment import split_data
from fedsim.experiments.scenario.draft import Draft
from fedsim.experiments.scenario.scenario import check_scenario
from fedsim.federation.server.personal_evaluator import PersonalEvaluator

SKEWED = {"partition.kind": "dirichlet", "partition.alpha": 0.2, "partition.clients": 12}
SKEWED |= {"partition.test_fraction": 0.25, "rounds": 3, "server.clients_per_round": 3}


@settings(max_examples=30)
@given(st.lists(st.integers(0, 9), max_size=5), st.floats(0.01, 0.99))
def test_parts_are_disjoint_stay_with_their_owner_and_leave_a_sample_to_train_on(sizes, fraction):
    sizes = np.array([5, *sizes])
    owners = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    numbers = torch.arange(len(owners))
    whole = Dataset(None, Samples(numbers, numbers), {}, None)
    data, left = hold_out_by_client(whole, owners, len(sizes), {"test": fraction}, 0)
    part = data.by_client["test"]
    assert sorted([*data.train.inputs, *part.samples.inputs]) == numbers.tolist()
    assert (owners[data.train.inputs.numpy()] == left).all()
    held = part.samples.inputs.numpy()[part.indices]
    assert (owners[held] == np.repeat(part.clients, part.sizes)).all()
    assert ((part.sizes > 0) == (sizes > 1)).all()
    assert (np.abs(part.sizes - fraction * sizes) <= 1).all()


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("fedavg", "auto"),
        ("centralized", "auto"),
        ("local-only", "auto"),
        ("fedper", "auto"),
        ("fedper", "loop"),
    ],
)
def test_every_client_is_scored_with_the_model_that_serves_it(name, backend, run):
    result = run(SKEWED | {"strategy.name": name, "runtime.backend": backend})
    data, _, _ = split_data(check_scenario(Draft.read(result.folder / "scenario.toml"), {}))
    part, path = data.prepared_parts(torch.float32)["test"], result.folder / "clients.safetensors"
    own, hits = load_file(path) if path.exists() else {}, []
    for client in range(12):
        result.model.load_state_dict({n: rows[client] for n, rows in own.items()}, strict=False)
        inputs, labels = part.share(np.array([client])).samples.tensors
        hits.append((result.model(inputs).argmax(dim=1) == labels).double())
    each = [float(own.mean()) for own in hits]
    wanted = {
        "": float(torch.cat(hits).mean()),
        "_mean": np.mean(each),
        "_worst_tenth": np.mean(sorted(each)[:2]),
    }
    for ending, value in wanted.items():
        assert result.summary[f"personal_accuracy{ending}"] == pytest.approx(value)
    if name != "centralized":
        population = json.loads((result.folder / "population.json").read_text())
        assert population["personal_accuracy"] == pytest.approx(each)
    assert ("test_accuracy" in result.summary) == (name != "fedper")
    assert "worst_tenth_accuracy" not in result.summary


def test_the_worst_tenth_of_a_regression_has_the_largest_errors(run):
    keys = QUADRATIC | {"partition.test_fraction": 0.5, "data.standardize": False, "client.lr": 1}
    summary = run(keys, model=Point(), data=quadratics([0, 3, 9, 4], [2, 2, 2, 1])).summary
    found = [summary[f"personal_rmse{ending}"] for ending in ("", "_mean", "_worst_tenth")]
    assert found == pytest.approx([14**0.5, 10 / 3, 5])


def test_without_test_parts_a_personal_method_shows_no_test_figure_and_says_why(run, caplog):
    result = run({"strategy.name": "fedper", "rounds": 1})
    fedsim.load_model(result.folder)
    assert "The clients kept 3.weight, 3.bias" in caplog.text
    assert [name for name in result.summary if name.endswith("accuracy")] == ["train_accuracy"]
    assert "set partition.test_fraction" in caplog.text


def test_a_stop_during_the_evaluation_leaves_no_state_of_that_round(run, monkeypatch, tmp_path):
    keys, evaluate = SKEWED | {"strategy.name": "fedper"}, PersonalEvaluator.evaluate

    def interrupted(self, state, *rest):
        found = evaluate(self, state, *rest)
        if state.round == 2:
            raise KeyboardInterrupt
        return found

    with monkeypatch.context() as patch:
        patch.setattr(PersonalEvaluator, "evaluate", interrupted)
        with pytest.raises(KeyboardInterrupt):
            run(keys, out=tmp_path / "stopped")
    assert_identical(fedsim.resume(tmp_path / "stopped", quiet=True).folder, run(keys).folder)


@pytest.mark.slow
def test_a_sweep_tunes_on_the_clients_validation_parts_and_tabulates_their_spread():
    command = ["sweep", "demo", "--over=strategy.name=fedavg,fedper", "--tune=client.lr=1e-5,0.1"]
    keys = SKEWED | {"runtime.workers": 1, "data.validation_fraction": 0.1}
    refused = invoke(*command, *sets(keys), "--out=no")
    assert "Set partition.validation_fraction" in refused.stderr
    keys["partition.validation_fraction"] = 0.2
    assert invoke(*command, *sets(keys), "--out=sweep").exit_code == 0
    assert invoke("report", "sweep").exit_code == 0
    for row in csv.DictReader(Path("sweep/summary.csv").read_text("utf-8-sig").splitlines()):
        assert row["chosen"] == "lr = 0.1"
        assert float(row["personal_accuracy_worst_tenth_mean"]) < float(
            row["personal_accuracy_mean_mean"]
        )
    assert list(Path("sweep").rglob("clients.png"))
