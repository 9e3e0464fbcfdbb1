"""Test samples that the data gives to a client score the model that serves that client."""

import json
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from torch.nn.functional import cross_entropy

import fedsim
from fedsim import InputError

DRAW = torch.Generator().manual_seed(0)
SITES = {"train": list("abc" * 10), "test": list("cacbacz")}
INPUTS = {split: torch.randn(len(own), 4, generator=DRAW) for split, own in SITES.items()}
LABELS = {split: torch.randint(3, (len(own),), generator=DRAW) for split, own in SITES.items()}
KEYS = {"rounds": 2, "partition.kind": "column", "strategy.name": "fedper"}


def from_tensors():
    pairs = {split: (INPUTS[split], LABELS[split]) for split in SITES}
    return {}, {"data": pairs | {"client": SITES["train"], "test_client": SITES["test"]}}


def from_dicts():
    def samples(split):
        rows = zip(INPUTS[split], LABELS[split], SITES[split], strict=True)
        return [{"x": x, "label": y, "client": site} for x, y, site in rows]

    return {}, {"data": {split: samples(split) for split in SITES}}


def from_npz():
    columns = {"x": INPUTS, "y": LABELS, "client": SITES}
    np.savez("a.npz", **{f"{n}_{s}": own[s] for n, own in columns.items() for s in SITES})
    return {"data.name": "npz", "data.path": "a.npz", "data.standardize": False}, {}


def from_leaf():
    for split, sites in SITES.items():
        rows = {site: torch.tensor([own == site for own in sites]) for site in set(sites)}
        users = {
            site: {"x": INPUTS[split][own].tolist(), "y": LABELS[split][own].tolist()}
            for site, own in rows.items()
        }
        Path(f"{split}.json").write_text(json.dumps({"user_data": users}))
    return {"data.name": "leaf", "data.path": ".", "data.standardize": False}, {}


def frame(split):
    return pandas.DataFrame(INPUTS[split].double().numpy(), columns=list("pqrs")).assign(
        client=SITES[split], label=LABELS[split].numpy()
    )


def from_two_tables():
    frame("train").to_csv("train.csv", index=False)
    frame("test").replace({"client": {"a": "A"}}).to_csv("test.csv", index=False)
    return {"data.name": "table", "data.path": ".", "data.standardize": False}, {}


def from_a_table_for_each_client():
    for split in SITES:
        for site, rows in frame(split).groupby("client"):
            rows.drop(columns="client").to_csv(f"{site}_{split}.csv", index=False)
    return {"data.name": "table", "data.path": ".", "data.standardize": False}, {}


def from_hugging_face():
    datasets = pytest.importorskip("datasets")
    splits = {
        s: datasets.Dataset.from_dict({"x": INPUTS[s], "label": LABELS[s], "client": SITES[s]})
        for s in SITES
    }
    datasets.DatasetDict(splits).save_to_disk("copy")
    return {"data.name": "hf:some/data", "data.path": "copy", "data.standardize": False}, {}


SOURCES = [value for name, value in dict(globals()).items() if name.startswith("from_")]


def loss_by_hand(folder):
    losses = [
        cross_entropy(fedsim.load_model(folder, client=site)(x[None]), y[None]).item()
        for x, y, site in zip(INPUTS["test"], LABELS["test"], SITES["test"], strict=True)
        if site != "z"
    ]
    return np.mean(losses)


@pytest.mark.parametrize("source", SOURCES)
def test_each_sample_is_scored_by_its_own_clients_model(source, run, caplog):
    keys, objects = source()
    result = run(KEYS | keys, **objects)
    assert result.summary["personal_loss"] == pytest.approx(loss_by_hand(result.folder), rel=1e-5)
    assert "1 of the 7 test samples" in caplog.text
    assert "not using" not in caplog.text
    assert "partition.test_fraction" not in caplog.text


@pytest.mark.slow
def test_workers_in_other_processes_score_the_same_samples(run):
    keys = KEYS | from_npz()[0]
    apart = run(keys | {"runtime.kind": "processes", "runtime.workers": 2})
    assert apart.summary["personal_loss"] == pytest.approx(run(keys).summary["personal_loss"])


def test_the_server_still_scores_all_of_them(run):
    result = run(KEYS | {"strategy.name": "fedavg"}, **from_tensors()[1])
    losses = cross_entropy(result.model(INPUTS["test"]), LABELS["test"], reduction="none").detach()
    found = result.summary["test_loss"], result.summary["personal_loss"]
    assert found == pytest.approx((losses.mean().item(), losses[:-1].mean().item()), rel=1e-5)


def test_a_smaller_test_set_keeps_its_owners(run):
    sites = np.arange(60) % 4  # the inputs tell nothing, and each site has a class of its own
    pair = np.ones((60, 2), "f4"), sites
    data = {"train": pair, "test": pair, "client": sites, "test_client": sites}
    keys = KEYS | {"data.test_size": 9, "client.lr": 0.5, "rounds": 5}
    assert run(keys, data=data).summary["personal_accuracy"] == 1


def test_texts_keep_their_owners(run):
    for split, count in (("train", 8), ("test", 2)):
        rows = "same words,north,yes\nsame words,south,no\n" * count
        Path(f"{split}.csv").write_text("text,client,label\n" + rows)
    keys = {"data.name": "text", "data.path": ".", "data.stop_words": "none", "data.length": 2}
    assert run(KEYS | keys | {"client.epochs": 5}).summary["personal_accuracy"] == 1


def test_a_fraction_that_the_user_set_is_held_out_in_their_place(run):
    objects, keys = from_tensors()[1], KEYS | {"partition.test_fraction": 0.3}
    named = run(keys, **objects).summary["personal_loss"]
    del objects["data"]["test_client"]
    assert named == run(keys, **objects).summary["personal_loss"]


@pytest.mark.parametrize(
    "keys",
    [
        {"partition.kind": "iid", "partition.clients": 3},
        {"partition.kind": "column", "privacy.noise_multiplier": 1},
    ],
)
def test_they_stay_the_servers_among_other_clients_and_in_a_private_run(keys, run):
    summary = run({"rounds": 1} | from_npz()[0] | keys).summary
    assert ("test_loss" in summary, "personal_loss" in summary) == (True, False)


def test_too_few_names_are_refused(run):
    data = from_tensors()[1]["data"] | {"test_client": ["a"]}
    with pytest.raises(InputError, match="'test_client' has 1 values for 7 test samples"):
        run(KEYS, data=data)
