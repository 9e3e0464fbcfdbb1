"""Hugging Face's data sets, from local copies in their real formats, and Flower's partitioners."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import assert_identical

from fedsim import InputError
from fedsim.experiments.runs.experiment import split_data
from fedsim.experiments.scenario.draft import Draft
from fedsim.experiments.scenario.scenario import check_scenario

pytestmark = pytest.mark.xdist_group("transformers")

PIXELS = np.random.default_rng(0).integers(0, 256, (30, 6, 6), dtype=np.uint8)
CHARACTERS = [row % 3 for row in range(30)]
WRITERS = [f"f{row % 4:04}_14" for row in range(30)]
BY_WRITER = {"kind": "column", "column": "writer_id"}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hub-cache")


def split(**sections):
    return split_data(check_scenario(Draft.read(sections), {}))


@pytest.fixture
def femnist():
    """With the columns of flwrlabs/femnist."""
    from datasets import ClassLabel, Dataset

    images = [Image.fromarray(image) for image in PIXELS]
    columns = {"image": images, "writer_id": WRITERS, "hsf_id": [0] * 30, "character": CHARACTERS}
    return Dataset.from_dict(columns).cast_column("character", ClassLabel(names=list("0aAz")))


@pytest.mark.parametrize("form", ["hub", "file", "disk"])
def test_images_with_a_natural_split(form, femnist):
    path = {"hub": "copy", "file": "copy/data/train-00000-of-00001.parquet", "disk": "disk"}[form]
    Path("copy/data").mkdir(parents=True)
    femnist.to_parquet("copy/data/train-00000-of-00001.parquet")
    femnist.save_to_disk("disk")
    section = {"name": "hf:flwrlabs/femnist", "path": path, "test_fraction": 0}
    data, owners, clients = split(data=section, partition=BY_WRITER)
    assert torch.equal(data.train.inputs, torch.from_numpy(PIXELS)[:, None])
    assert (data.train.targets.tolist(), data.spec.classes) == (CHARACTERS, tuple("0aAz"))
    assert (owners.tolist(), clients) == ([row % 4 for row in range(30)], 4)


def test_they_train_alike_from_the_disk_and_from_memory(femnist, run):
    femnist.save_to_disk("disk")
    scenario = {"rounds": 2, "data": {"name": "hf:disk"}, "partition": BY_WRITER}
    assert_identical(run({"data.in_memory": False}, scenario).folder, run({}, scenario).folder)


@pytest.mark.slow
def test_the_next_character_of_each_speaker(run):
    """With the columns of flwrlabs/shakespeare."""
    line = "To be, or not to be. " * 9
    rows = [
        {"character_id": "AB"[place % 2], "x": line[place : place + 5], "y": line[place + 5]}
        for place in range(len(line) - 5)
    ]
    Path("lines.jsonl").write_text("\n".join(map(json.dumps, rows)))
    section = {"name": "hf:lines.jsonl", "tokens": "characters", "length": 5, "test_fraction": 0}
    sections = {"data": section, "partition": {"kind": "column", "column": "character_id"}}
    data, _, clients = split(**sections)
    texts = ["".join(data.spec.vocabulary[n] for n in ids) for ids in data.train.inputs.tolist()]
    assert (texts, clients) == ([row["x"] for row in rows], 2)
    assert [data.spec.classes[n] for n in data.train.targets] == [row["y"] for row in rows]
    keys = {"model.name": "transformer", "client.optimizer": "adam", "client.lr": 0.01}
    assert run(keys, sections).summary["train_accuracy"] > 0.9


def test_a_split_whose_labels_are_hidden_is_left_out(caplog):
    from datasets import ClassLabel, Dataset, DatasetDict

    def rows(labels):
        table = Dataset.from_dict({"text": ["dull film", "fine film"] * 3, "label": labels * 3})
        return table.cast_column("label", ClassLabel(names=["neg", "pos"]))

    DatasetDict(train=rows([0, 1]), validation=rows([1, 1]), test=rows([-1, -1])).save_to_disk(
        "glue"
    )
    data, _, _ = split(data={"name": "hf:glue", "test_fraction": 0}, partition={"clients": 2})
    assert {name: held.targets.tolist() for name, held in data.held_out.items()} == {
        "validation": [1] * 6
    }
    assert "not using the split 'test'" in caplog.text


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"path": "nowhere"}, "data.path: there is no"),
        ({"target": "charcter"}, "Did you mean 'character'"),
        ({"target": "character", "input": "image", "path": "sizes"}, "data.image_size"),
        ({"path": "numbers"}, "data.target: say which column it is. Choose from: a, b"),
    ],
)
def test_a_mistake_in_the_data_is_named(section, message, femnist):
    femnist.save_to_disk("disk")
    femnist.map(lambda row, n: {"image": row["image"].resize((6 + n % 2, 6))}, True).save_to_disk(
        "sizes"
    )
    type(femnist).from_dict({"a": [1, 2], "b": [1, 2]}).save_to_disk("numbers")
    with pytest.raises(InputError, match=message):
        split(data={"name": "hf:some/name", "path": "disk"} | section)


def test_a_flower_partitioner_decides_the_clients():
    section = {"kind": "flwr:PathologicalPartitioner", "clients": 5, "num_classes_per_partition": 2}
    data, owners, clients = split(partition=section | {"class_assignment_mode": "deterministic"})
    labels = data.train.targets.numpy()
    assert [set(labels[owners == c]) for c in range(clients)] == [{c, c + 1} for c in range(5)]


def test_its_draws_follow_the_scenarios_seed():
    section = {"kind": "flwr:Dirichlet", "alpha": 0.3}
    first, again, other = (split(seed=seed, partition=section)[1] for seed in (0, 0, 1))
    assert (first == again).all()
    assert np.bincount(first).tolist() != np.bincount(other).tolist()


def test_it_may_use_a_column_or_leave_samples_out(femnist, run):
    femnist.save_to_disk("disk")
    section = {
        "kind": "flwr:GroupedNaturalIdPartitioner",
        "partition_by": "writer_id",
        "group_size": 2,
    }
    _, owners, _ = split(
        data={"name": "hf:disk", "test_fraction": 0}, partition=section | {"sort_unique_ids": True}
    )
    assert owners.tolist() == [row % 4 // 2 for row in range(30)]
    keys = {
        "partition.kind": "flwr:SizePartitioner",
        "partition.partition_sizes": [30, 70],
        "rounds": 1,
    }
    assert run(keys).summary["gradient_evaluations"] == 100


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"kind": "flwr:Dirichlt"}, "Did you mean 'DirichletPartitioner'"),
        ({"kind": "flwr:Dirichlet"}, "missing .* 'alpha'"),
        ({"kind": "flwr:Dirichlet", "alpah": 1}, "Did you mean 'alpha'"),
    ],
)
def test_a_mistake_in_the_partition_is_named(section, message):
    with pytest.raises(InputError, match=message):
        split(partition=section)
