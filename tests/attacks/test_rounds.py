"""Many rounds of Adam with dropout, on tables."""

import csv
import random
from pathlib import Path

import pytest
import torch
from fedsim.attacks import attack, infer_membership
from fedsim.attacks.assessment import assess
from fedsim.attacks.cases import RecordedRun
from fedsim.attacks.cases.whole_rows import RowMeasure
from fedsim.attacks.client.update_models import InterpolatedPath, MeanAdamStep
from fedsim.attacks.optimisation.distances import cosine
from safetensors.torch import load_file
from torch import nn

from fedsim import InputError


def patients(run, keys, rows=8):
    draw = random.Random(0)
    lines = (
        f"{draw.gauss(50, 10):.0f},{draw.gauss(120, 15):.0f},{draw.gauss(7, 2):.1f},"
        f"{draw.choice('abc')},{draw.choice('def')},{draw.choice(['ill', 'well', 'well'])}\n"
        for _ in range(600)
    )
    Path("t.csv").write_text("age,pressure,sugar,ward,diet,outcome\n" + "".join(lines))
    torch.manual_seed(0)
    hidden = nn.Linear(9, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 32), nn.ReLU()
    model = nn.Sequential(*hidden, nn.Linear(32, 2))
    scenario = {
        "rounds": 6,
        "data": {"name": "table", "path": "t.csv", "train_size": 4 * rows, "test_fraction": 0.8},
        "partition": {"clients": 4},
        "client": {"optimizer": "adam", "lr": 0.001, "epochs": 3, "batch_size": 3},
        "record": {"clients": [0], "participations": 6, "truth": True},
    }
    return run(keys, scenario, model=model).folder, model


@pytest.mark.slow
def test_rounds_of_adam_give_whole_rows_away_and_the_attacker_knows_which(run):
    folder, model = patients(run, {})
    how = {"model": model, "options": {"iterations": 500}, "quiet": True}
    result = attack(folder, rounds="1-6", out="out", **how)
    assert result["rounds"] == [1, 2, 3, 4, 5, 6]
    assert result["recovered"] >= 3 + result["blind_scores"]["recovered"]
    assert result["sure_and_recovered"] >= max(2, len(result["sure"]) - 1)
    assert sum(own["recovered"] for own in result["by_class"].values()) == result["recovered"]
    assert "public samples" in result["threat_model"]
    indicators = load_file("out/reconstruction.safetensors")["inputs"][:, 3:]
    assert set(indicators.round(decimals=4).flatten().tolist()) == {0, 1}
    with Path("out/reconstruction.csv").open() as file:
        assert [n for n, row in enumerate(csv.DictReader(file)) if row["sure"] == "1"] == (
            result["sure"]
        )
    with pytest.raises(InputError, match="--rounds all"):
        attack(folder, **how)
    with pytest.raises(InputError, match="sme attacks one round"):
        attack(folder, rounds="all", method="sme", **how)


def test_membership_counts_a_client_once_and_gains_from_its_rounds(run):
    folder, model = patients(run, {}, rows=30)
    result = infer_membership(folder, rounds="all", model=model, quiet=True)
    assert (result["members"], len(result["updates"]), len(result["combined"])) == (30, 6, 1)
    assert sum(own["members"] for own in result["each_class"].values()) == 30
    assert result["auc"] > sum(update["auc"] for update in result["updates"]) / 6


def test_the_model_of_adam_is_closer_to_its_update_than_a_gradient_is(run):
    folder, model = patients(run, {}, rows=30)
    case = RecordedRun(folder, {"model": model}).case(3, 0)
    view, truth = case.view, case.truth.tensors
    adam, gradient = (
        cosine(update_model(*truth, None), view.split(view.mean_gradient))
        for update_model in (MeanAdamStep(view, case.public[:64]), InterpolatedPath(view))
    )
    assert adam < 0.5 * gradient


def test_unrelated_rows_recover_no_more_than_the_blind_guess(run):
    folder, model = patients(run, {"rounds": 1}, rows=30)
    case = RecordedRun(folder, {"model": model}).case(1, 0)
    scores = assess(case, case.public[:30], case.truth)
    assert scores["recovered"] <= scores["blind_scores"]["recovered"]


def test_a_whole_row_has_every_category_and_every_number_within_the_tolerance():
    measure = RowMeasure([1, 2], torch.tensor([0.319]))
    truth = torch.tensor([[0.0, 1, 0], [5, 0, 1], [10, 0, 0], [15, 1, 0]])
    guesses = torch.tensor([[15.32, 1, 0], [10.3, 0, 0], [5, 1, 0], [-0.3, 1, 0]])
    partners, is_whole = measure.paired(truth, guesses)
    assert (partners.tolist(), is_whole.tolist()) == ([3, 2, 1, 0], [True, False, True, False])
