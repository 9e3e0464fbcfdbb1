import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from fedsim.attacks import infer_membership
from fedsim.attacks.cases.recorded import RecordedRun
from fedsim.attacks.membership.roc import Ranks
from fedsim.attacks.membership.sample_gradients import by_layer
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from sklearn.metrics import roc_auc_score, roc_curve
from support import invoke
from torch import nn

from fedsim import InputError

KEYS = {"rounds": 5, "data.train_size": 200, "data.test_fraction": 0.5, "partition.clients": 10}
KEYS["record"] = {"rounds": [5], "most_clients": 5, "truth": True}


@settings(max_examples=30)
@given(st.integers(0, 10**6), st.sampled_from([3, 1000]))
def test_the_figures_are_those_of_scikit_learn_with_ties_and_weights(seed, levels):
    random = np.random.default_rng(seed)
    members, others = (
        random.integers(levels, size=20) + 1.0,
        random.integers(levels, size=300) + 0.0,
    )
    weights = random.random(300)
    ranks = Ranks.of(*map(torch.from_numpy, (members, others, weights)))
    given = [1] * 20 + [0] * 300, [*members, *others]
    weights = [*np.ones(20), *weights]
    assert ranks.auc == pytest.approx(roc_auc_score(*given, sample_weight=weights))
    fpr, tpr, _ = roc_curve(*given, sample_weight=weights, drop_intermediate=False)
    assert ranks.true_positive_rate(0.01) == pytest.approx(tpr[fpr <= 0.01].max())


def test_the_factors_give_each_samples_own_gradient(run):
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 3, 3, stride=2, padding=1), nn.ReLU(inplace=True), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(48, 10, bias=False)).double()
    keys = {"rounds": 1, "record.rounds": [1], "client.batch_size": "full"}
    case = RecordedRun(run(KEYS | keys, model=model).folder, {"model": model}).case(1, 0)
    ((convolution, dense),) = by_layer(case.view, case.truth).of(case.truth)
    inputs, labels = case.view.space.to_model(case.truth.inputs), case.truth.targets
    nn.functional.cross_entropy(model(inputs[3:4]), labels[3:4]).backward()
    first = torch.cat([model[0].weight.grad.flatten(1), model[0].bias.grad[:, None]], dim=1)
    for factors, gradient in ((convolution, first), (dense, model[3].weight.grad)):
        weights = torch.rand_like(gradient)
        torch.testing.assert_close(factors.inner(weights)[3], (gradient * weights).sum())
        squares = (gradient**2 * weights).sum()
        torch.testing.assert_close(factors.weighted_squares(weights)[3], squares)


def test_the_command_finds_every_member_of_a_bare_update(run):
    folder = run(KEYS).folder
    arguments = "membership", folder, "--round=5", "--client=0", "--out=out"
    printed = invoke(*arguments).stdout
    assert printed.startswith("Membership leaks from the update of client 0 in round 5")
    result = json.loads(Path("out/result.json").read_text())
    assert (result["auc"], result["tpr_at_1_percent"], result["members"]) == (1, 1, 20)
    assert Path("out/roc.png").stat().st_size > 3000
    assert "nothing is overwritten" in invoke(*arguments).stderr
    assert invoke("report", folder, "--attack=out").exit_code == 0
    assert "Membership leaks" in (folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("keys", "least"),
    [
        ({"compression.kind": "top-k"}, 0.75),
        pytest.param({"model.name": "cnn"}, 0.9, marks=pytest.mark.slow),
        ({}, 0.99),
    ],
)
def test_members_are_found_and_those_who_never_took_part_are_not(keys, least, run):
    folder = run(KEYS | keys).folder
    assert infer_membership(folder, quiet=True)["auc"] > least
    reference = load_file(folder / "truth/reference.safetensors")
    for client in range(5):
        rows = slice(-40 * client - 41, -40 * client - 1)
        strangers = {name: reference[name][rows].clone() for name in ("inputs", "labels")}
        save_file(strangers, folder / f"truth/round-5-client-{client}.safetensors")
    kept = {name: values[:-201] if values.dim() else values for name, values in reference.items()}
    save_file(kept, folder / "truth/reference.safetensors")
    result = infer_membership(folder, quiet=True)
    assert (result["auc"], result["final_model"]["auc"]) == pytest.approx((0.5, 0.5), abs=0.08)
    assert result["tpr_at_1_percent"] < 0.06


def test_a_clients_labels_alone_are_no_leak_of_membership(run):
    keys = {"partition": {"kind": "shards", "clients": 5}, "data.train_size": 600, "rounds": 1}
    folder = run(KEYS | keys | {"record.rounds": [1]}).folder
    reference = load_file(folder / "truth/reference.safetensors")
    for path in folder.glob("truth/round-*"):
        alike = torch.isin(reference["labels"][:300], load_file(path)["labels"].unique())
        save_file({name: reference[name][:300][alike] for name in ("inputs", "labels")}, path)
    kept = {name: values[300:] if values.dim() else values for name, values in reference.items()}
    save_file(kept, folder / "truth/reference.safetensors")
    assert infer_membership(folder, quiet=True)["auc"] == pytest.approx(0.5, abs=0.08)


def test_a_final_model_that_memorised_its_samples_leaks(run):
    torch.manual_seed(0)
    data = torch.randn(400, 60), torch.randint(4, (400,))
    keys = {"rounds": 30, "client.epochs": 5, "data.train_size": 100, "partition.clients": 5}
    result = infer_membership(run(KEYS | keys, data=data).folder, cohort_sum=True, quiet=True)
    assert result["final_model"]["auc"] > 0.85
    assert (result["members"], result["auc"] > 0.85) == (100, True)


def test_what_is_missing_is_named(run):
    folder = run(KEYS).folder
    (folder / "truth/reference.safetensors").unlink()
    with pytest.raises(InputError, match="kept no non-members"):
        infer_membership(folder)
    shutil.rmtree(folder / "truth")
    with pytest.raises(InputError, match=r"record\.truth = true"):
        infer_membership(folder)
    assert not (folder / "attacks").exists()
