"""The bundled benchmarks' data and losses, against published counts and their definitions."""

import itertools
import statistics
from collections import Counter
from pathlib import Path

import pytest
import torch
from fedsim.scenarios import flamby, shakespeare
from support import invoke
from torch import nn

from fedsim.experiments.reports.study import Study

SPEECHES = "client,text\n" + "a,To be\nb,Or not\nb," + "ha" * 45 + "\nb,é!\nc,Ay\nc,No\n"


def test_the_hospitals_have_flambys_numbers_of_patients(reference_data):
    data = flamby.heart_disease(reference_data / "heart-disease")
    assert list(Counter(data["client"]).values()) == [199, 172, 30, 85]
    assert data["test"][0].shape == (740 - 486, 13)
    cleveland = data["train"][0][:199]
    torch.testing.assert_close(cleveland.std(dim=0), torch.ones(13))


def test_the_cox_loss_and_the_concordance_follow_their_definitions():
    random = torch.Generator().manual_seed(0)
    risks = torch.randint(4, (12, 1), generator=random).double()
    died, days = (torch.randint(most, (12,), generator=random).double() for most in (2, 6))
    terms = [risks[days >= days[i]].exp().sum().log() - risks[i, 0] for i in range(12) if died[i]]
    pairs = [
        (risks[i] > risks[j]) + (risks[i] == risks[j]) / 2
        for i, j in itertools.permutations(range(12), 2)
        if died[i] and (days[i] < days[j] or (days[i] == days[j] and not died[j]))
    ]
    outcomes = torch.stack([died, days], dim=1)
    assert flamby.cox_loss(risks, outcomes) == pytest.approx(sum(terms) / 12)
    assert flamby.concordance(risks, outcomes) == pytest.approx(float(sum(pairs)) / len(pairs))


def test_each_speech_is_windows_whose_padding_is_not_scored():
    Path("plays.csv").write_text(SPEECHES, "utf-8")
    data = shakespeare.speeches("plays.csv")
    (inputs, targets), (_, test_targets) = data["train"], data["test"]
    assert data["client"] == ["b", "b", "b", "c"]
    assert (targets != -100).sum(dim=1).tolist() == [7, 80, 10, 3]
    assert (test_targets != -100).sum(dim=1).tolist() == [3, 3]
    assert inputs[1, 1:].equal(targets[1, :-1])


def test_the_lstm_has_the_published_size_and_takes_plain_pytorchs_step(run):
    Path("plays.csv").write_text(SPEECHES, "utf-8")
    keys = {"data.path": "plays.csv", "server.clients_per_round": None, "server.cohorts": [[0]]}
    keys |= {"runtime.backend": "loop"}
    plain = run(keys | {"rounds": 0}, "shakespeare").model.train()
    assert sum(weight.numel() for weight in plain.parameters()) == 822_570
    inputs, targets = (part[:3] for part in shakespeare.speeches("plays.csv")["train"])
    scores = plain.readout(plain.lstm(plain.embedding(inputs))[0])
    nn.functional.cross_entropy(scores.flatten(0, 1), targets.flatten()).backward()
    stepped = {name: weight - weight.grad for name, weight in plain.named_parameters()}
    trained = run(keys | {"rounds": 1}, "shakespeare").model
    torch.testing.assert_close(dict(trained.named_parameters()), stepped)


def test_the_lstm_reads_a_text_out_at_its_last_word(run):
    Path("texts.csv").write_text("text,label\n" + "fine film,good\npoor plot today,bad\n" * 5)
    keys = {"data": {"name": "text", "path": "texts.csv", "length": 6}, "partition.clients": 2}
    model = run(keys | {"model": {"name": "lstm", "hidden": 8}, "rounds": 0}).model
    _, (last, _) = model.lstm(model.embedding(torch.tensor([[2, 1]])))
    torch.testing.assert_close(model(torch.tensor([[2, 1, 0, 0, 0, 0]])), model.readout(last[-1]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "folder", "metric", "published"),
    [
        (
            "heart",
            "heart-disease",
            "accuracy",
            {"FedAvg": (0.748, 0.027), "FedAdam": (0.779, 0.015)},
        ),
        ("tcga", "tcga-brca", "concordance", {"FedAvg": (0.735, 0.175), "FedAdam": (0.842, 0.017)}),
    ],
)
def test_flamby_is_within_the_published_spread(name, folder, metric, published, reference_data):
    result = invoke(
        "sweep", f"flamby-{name}", f"--set=data.path={reference_data / folder}", "--out=out"
    )
    assert result.exit_code == 0, result.stderr
    runs = {setting.variant: setting.runs for setting in Study.read(Path("out")).compared}
    for variant, (mean, deviation) in published.items():
        measured = statistics.mean(own.summary[f"test_{metric}"] for own in runs[variant])
        assert measured == pytest.approx(mean, abs=deviation)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "data", "published"),
    [("shakespeare", "shakespeare.csv.gz", 0.569), ("insa-mnist-cnn", "mnist", 0.886)],
)
def test_a_full_run_is_within_a_point_of_the_published_one(
    name, data, published, run, reference_data
):
    result = run({"data.path": str(reference_data / data)}, name)
    assert result.summary["test_accuracy"] == pytest.approx(published, abs=0.01)
