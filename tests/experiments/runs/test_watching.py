"""Following a run from outside: the callback, TensorBoard, and the survey of its clients."""

import json

import pandas as pd
import pytest
import torch
from support import OWN_CLIENTS, assert_identical, by_client
from torch import nn

import fedsim


def test_a_callback_gets_each_round_and_can_stop_the_run(run):
    seen = []

    def watch(row):
        seen.append(dict(row))
        row.clear()
        return len(seen) == 2

    stopped = run({"rounds": 4}, callback=watch)
    assert (stopped.summary["status"], seen) == ("stopped", stopped.metrics)
    fedsim.resume(stopped.folder, callback=seen.append, quiet=True)
    assert [row["round"] for row in seen] == [1, 2, 3, 4]
    assert_identical(stopped.folder, run({"rounds": 4}).folder)


def test_a_callback_that_fails_loses_no_round(run, tmp_path):
    """Its exception is the caller's own, as is Optuna's when it prunes a trial."""
    with pytest.raises(ZeroDivisionError):
        run({"rounds": 4}, callback=lambda row: 1 / (row["round"] - 2), out=tmp_path / "run")
    assert fedsim.resume(tmp_path / "run", stop_after=2, quiet=True).summary["rounds"] == 2


def test_tensorboard_reads_each_round_once_though_some_were_replayed(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folder = run({"rounds": 4, "runtime.tensorboard": True}, stop_after=3).folder
    (folder / "checkpoint.safetensors").unlink()
    rows = fedsim.resume(folder, quiet=True).metrics
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("test/accuracy")
    assert [event.step for event in events] == [1, 2, 3, 4]
    assert [e.value for e in events] == pytest.approx([row["test_accuracy"] for row in rows])


def test_the_metrics_load_into_pandas_in_a_line(run):
    result = run({"rounds": 3})
    frame = pd.read_json(result.folder / "metrics.jsonl", lines=True)
    assert frame["test_loss"].tolist() == pytest.approx([r["test_loss"] for r in result.metrics])


def test_each_client_is_scored_on_its_own_samples(run):
    # The model always says class 0, and client k has k of its 20 samples in that class.
    model = nn.Linear(1, 2)
    model.load_state_dict({"weight": torch.zeros(2, 1), "bias": torch.tensor([1.0, 0])})
    labels = [(torch.arange(20) >= k).long() for k in range(20)]
    data = by_client([torch.zeros(20, 1)] * 20, labels)
    result = run(OWN_CLIENTS | {"rounds": 0}, model=model, data=data)
    population = json.loads((result.folder / "population.json").read_text())
    assert population["accuracy"] == [k / 20 for k in range(20)]
    assert population["labels"] == [[k, 20 - k] for k in range(20)]
    tails = result.summary["clients_accuracy"], result.summary["worst_tenth_accuracy"]
    assert tails == pytest.approx((0.475, 0.025))


def test_a_private_run_keeps_nothing_of_its_clients_labels(run):
    result = run({"rounds": 1, "privacy.noise_multiplier": 1.0})
    assert not (result.folder / "population.json").exists()
    result = run({"rounds": 1, "privacy.noise_multiplier": 1.0, "server.evaluate_clients": True})
    assert "labels" not in json.loads((result.folder / "population.json").read_text())
