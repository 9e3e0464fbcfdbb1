"""Named test sets, and the feature skew and the backdoor that are measured on them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_identical, blobs, invoke
from torch import nn
from torch.nn import functional
from torch.utils.data import Subset, TensorDataset

import fedsim
from fedsim.core.directions import direction_of
from fedsim.core.errors import RefusalError
from fedsim.experiments.runs.experiment import Experiment
from fedsim.experiments.scenario.draft import Draft
from fedsim.experiments.scenario.scenario import check_scenario
from fedsim.federation.node.node import Node

IMAGES = torch.rand(60, 1, 4, 4, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(60) % 3
LOOP = {"runtime.backend": "loop"}


def prepared(samples, **sections):
    return Experiment.prepare(
        check_scenario(Draft.read(sections), {"data": samples} if samples else {})
    )


def images():
    train, test = (
        Subset(TensorDataset(IMAGES, LABELS), rows) for rows in (range(48), range(48, 60))
    )
    return {"train": train, "test": test}


def samples_of(client, data):
    return data.share(np.array([client])).samples.whole()


def rows_in(images, among):
    """Where each image is, or -1."""
    nearest = torch.cdist(images.flatten(1), among.flatten(1), p=1).min(dim=1)
    return nearest.indices.where(nearest.values < 1e-5, -1)


def test_each_evaluation_scores_a_named_set_as_it_would_the_test_set(run):
    inputs, labels = blobs()
    moved = inputs[:30] + 2, labels[:30]
    keys = {"rounds": 2, "data.standardize": True, "model.metrics": "f1"} | LOOP
    data = {"train": (inputs, labels), "test": (inputs[:9], labels[:9])}
    data |= {"test_sets": {"moved": Subset(TensorDataset(*moved), range(30))}}
    stopped = run(keys, data=data, stop_after=1).folder
    named = fedsim.resume(stopped, data=data, quiet=True)
    usual = run(keys, data={"train": (inputs, labels), "test": moved})
    for found, wanted in zip(
        [*named.metrics, named.summary], [*usual.metrics, usual.summary], strict=True
    ):
        assert all(found[f"moved_{m}"] == wanted[f"test_{m}"] for m in ("loss", "accuracy", "f1"))
    assert [direction_of(f"{n}_accuracy") for n in ("moved", "backdoor")] == ["higher", "lower"]


@pytest.mark.parametrize("name", ["test", "local", "own_test", "a/b", 3])
def test_a_name_that_could_be_taken_for_another_is_refused(name, run):
    with pytest.raises(fedsim.InputError, match="cannot be called"):
        run(data={"train": blobs(), "test_sets": {name: blobs()}})


def test_a_device_refuses_to_score_a_named_set():
    setup = prepared(images()).setup
    with pytest.raises(RefusalError, match="only a server"):
        Node(replace(setup, held_out={"moved": setup.examples}), torch.device("cpu"))


@pytest.mark.parametrize("in_memory", [True, False])
def test_each_client_and_each_test_set_has_its_domains_rotation(in_memory):
    partition = {"kind": "rotation", "clients": 6, "test_fraction": 0.25}
    experiment = prepared(images(), partition=partition, data={"in_memory": in_memory})
    own, held_out = experiment.setup.data, experiment.coordinator.evaluator.held_out
    for client in range(6):
        for inputs, labels in (samples_of(client, part) for part in (own, own.held_out["test"])):
            rows = rows_in(inputs.rot90(-client, (2, 3)), IMAGES)
            assert (rows >= 0).all()
            assert torch.equal(LABELS[rows], labels)
    for k in range(4):
        wanted = IMAGES[48:].rot90(k, (2, 3))
        torch.testing.assert_close(held_out[f"domain{k}"].whole().inputs, wanted)
        torch.testing.assert_close(held_out["test"].whole().inputs[k::4], wanted[k::4])


def test_noise_has_its_domains_deviation_in_the_models_units_and_spares_categories():
    values = 50 * np.random.default_rng(0).normal(size=4000)
    rows = (f"{x},{'ab'[row % 2]},{'yn'[int(x > 0)]}" for row, x in enumerate(values))
    Path("t.csv").write_text("\n".join(["x,kind,label", *rows]))
    data = {"name": "table", "path": "t.csv", "target": "label", "test_fraction": 0.5}
    experiment = prepared(None, data=data, partition={"kind": "noise", "domains": 3})
    held_out = experiment.coordinator.evaluator.held_out
    noise = held_out["domain2"].inputs - held_out["domain0"].inputs
    assert noise.std(dim=0).tolist() == pytest.approx([1, 0, 0], abs=0.05)
    assert held_out["domain0"].inputs[:, 0].std() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("in_memory", [True, False])
def test_a_backdoor_poisons_only_its_own_clients_samples(in_memory):
    adversary = {"kind": "backdoor", "clients": [1], "target": 2, "size": 2}
    sections = {"adversary": adversary, "partition": {"clients": 2}}
    own = prepared(images(), data={"in_memory": in_memory}, **sections).setup.data
    assert (rows_in(samples_of(0, own).inputs, IMAGES) >= 0).all()
    (inputs, labels), triggered = samples_of(1, own), IMAGES.clone()
    triggered[:, :, 2:, 2:] = 1
    clean = rows_in(inputs, IMAGES)
    assert torch.equal(clean < 0, rows_in(inputs, triggered) >= 0)
    assert torch.equal(labels, LABELS[clean].where(clean >= 0, 2))
    assert 6 <= (clean < 0).sum() <= 18


def test_a_backdoors_round_and_success_rate_are_those_of_a_plain_loop(run):
    Path("marks.py").write_text("def mark(inputs):\n    inputs[:, 0] = 9\n    return inputs\n")
    (inputs, labels), model = blobs(), nn.Linear(5, 3)
    data = {"train": (inputs, labels), "test": (inputs, labels), "client": [0, 1] * 45}
    keys = {"rounds": 1, "partition.kind": "column", "client.batch_size": "full", "client.lr": 0.02}
    keys |= {"adversary.kind": "backdoor", "adversary.clients": [1], "adversary.fraction": 1}
    keys |= {"adversary.trigger": "marks.py:mark", "adversary.scale": 3} | LOOP
    result = run(keys, model=model, data=data)
    marked = inputs.index_fill(1, torch.tensor(0), 9)
    honest = functional.cross_entropy(model(inputs[::2]), labels[::2])
    hostile = functional.cross_entropy(model(marked[1::2]), 0 * labels[1::2])
    ((honest + 3 * hostile) / 2).backward()
    torch.optim.SGD(model.parameters(), 0.02).step()
    torch.testing.assert_close(result.model.state_dict(), model.state_dict())
    rate = (model(marked[labels != 0]).argmax(dim=1) == 0).double().mean()
    assert result.summary["backdoor_accuracy"] == pytest.approx(float(rate))


@pytest.mark.slow
def test_a_backdoor_takes_hold_on_rotated_digits_and_survives_a_resume(run):
    keys = {"adversary.kind": "backdoor", "rounds": 15, "partition.kind": "rotation"}
    keys |= {"partition.degrees": 10}
    assert run(keys | {"adversary.clients": 0}).summary["backdoor_accuracy"] < 0.3
    attacked = fedsim.resume(run(keys | {"adversary.clients": 3}, stop_after=4).folder, quiet=True)
    assert attacked.summary["backdoor_accuracy"] > 0.9
    assert_identical(attacked.folder, run(keys | {"adversary.clients": 3}).folder)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"partition.kind": "rotation", "data.name": "moons"}, "takes images"),
        ({"partition.kind": "noise", "partition.clients": 3}, "cannot fill"),
        ({"adversary.kind": "backdoor", "data.name": "moons"}, "adversary.trigger"),
        ({"adversary.kind": "backdoor", "adversary.target": "cat"}, "no class 'cat'"),
        ({"adversary.kind": "backdoor", "data.test_fraction": 0}, "test samples"),
    ],
)
def test_what_does_not_fit_the_data_is_refused(keys, message, run):
    with pytest.raises(fedsim.InputError, match=message):
        run(keys)


def test_feature_skew_is_refused_on_devices():
    result = invoke("deploy", "init", "demo", "--server=localhost", "--set=partition.kind=noise")
    assert "only in simulation" in result.stderr
