"""A specification is fitted on training samples alone, and afterwards only applied."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_agree, invoke

import fedsim
from fedsim.experiments.runs.experiment import split_data
from fedsim.experiments.scenario.draft import Draft
from fedsim.experiments.scenario.scenario import check_scenario

PARTITION = {"kind": "iid", "clients": 3, "test_fraction": 0.3, "validation_fraction": 0.2}
TABLE = {"name": "table", "path": "t.csv", "categorical": ["tag"]}


def write_table():
    rows = (f"{n * n / 8},tag{n},{n * n + 0.5}\n" for n in range(40))
    Path("t.csv").write_text("x,tag,y\n" + "".join(rows))


def split(**data):
    return split_data(check_scenario(Draft.read({"data": data, "partition": PARTITION}), {}))[0]


def test_no_test_row_shapes_the_scaling_or_the_categories():
    write_table()
    data = split(**TABLE)
    x, y = data.train.inputs[:, 0].numpy(), data.train.targets.numpy()
    assert len(x) < 20
    assert data.spec.input_scaling.mean[0] == data.spec.fill[0] == pytest.approx(x.mean())
    assert data.spec.target_scaling.std == pytest.approx([y.std()])
    tags = data.spec.categories["tag"]
    assert [tags[int(code) - 1] for code in data.train.inputs[:, 1]] == [
        f"tag{n:.0f}" for n in np.sqrt(8 * x)
    ]
    assert len(tags) == len(x)
    for held in (data.held_out["test"], *(part.samples for part in data.by_client.values())):
        assert not data.spec.prepare(held, torch.float32).inputs[:, 1:].any()


def test_no_test_text_adds_a_word():
    Path("t.csv").write_text("text,label\n" + "".join(f"film w{n},{n % 2}\n" for n in range(40)))
    data = split(name="text", path="t.csv", length=2)
    assert len(data.spec.vocabulary) == len(data.train) + 2
    assert data.train.inputs.all()
    assert not data.by_client["test"].samples.inputs[:, 1].any()


def test_a_sites_summary_leaves_out_what_its_device_holds_out():
    write_table()
    Path("s.toml").write_text(
        'data = { name = "table", path = "t.csv", categorical = ["tag"], test_fraction = 0.25 }\n'
        "partition.test_fraction = 0.5"
    )
    assert invoke("deploy", "summarise", "s.toml", "--out=s.json", "--min-rows=1").exit_code == 0
    summary = json.loads(Path("s.json").read_text())
    numbers = np.array([int(tag[3:]) for tag in summary["form"]["categories"]["tag"]])
    assert summary["samples"] == len(numbers) == 15
    assert summary["inputs"][0]["mean"] == pytest.approx((numbers**2 / 8).mean())


def test_a_resumed_run_fits_and_asks_nothing(run, monkeypatch):
    write_table()
    keys = {"rounds": 2, "data": TABLE, "partition": PARTITION, "runtime.backend": "loop"}
    whole, stopped = run(keys).folder, run(keys, stop_after=1).folder
    for name in ("dataset.fit", "dataset.require_clear_task", "sources.table.refuse_identifier"):
        monkeypatch.setattr(f"fedsim.data.{name}", None)
    fedsim.resume(stopped, quiet=True)
    assert_agree(stopped, whole)
