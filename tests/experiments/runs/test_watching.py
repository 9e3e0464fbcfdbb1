"""Following a run from outside: the callback, TensorBoard, and the survey of its clients."""

import json
import re

import pandas as pd
import pytest
import torch
from support import (
    OWN_CLIENTS,
    QUADRATIC,
    REPOSITORY,
    Point,
    assert_identical,
    by_client,
    quadratics,
)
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


def test_a_callback_sees_each_rounds_model_and_cannot_change_the_run(run):
    seen = []

    def watch(metrics, model, settings, folder=None):
        seen.append((model.x.item(), settings["client.lr"], folder))
        model.x.data.zero_()

    keys = QUADRATIC | {"rounds": 3, "client.lr": 0.5}
    run(keys, model=Point(), data=quadratics([8]), callback=watch)
    assert seen == [(4, 0.5, None), (6, 0.5, None), (7, 0.5, None)]
    with pytest.raises(fedsim.InputError, match="its argument 'net'"):
        run(callback=lambda metrics, net: None)


def test_in_a_sweep_a_callback_sees_every_run_and_its_exception_reaches_the_caller(capsys):
    seen = []

    def watch(metrics, model, folder):
        seen.append((folder.name, model.x.item()))
        if len(seen) == 3:
            raise LookupError("enough")

    def sweep():
        given = {"model": Point(), "data": quadratics([8]), "overrides": QUADRATIC | {"rounds": 2}}
        return fedsim.sweep({}, over={"client.lr": [0.5, 0.25]}, out="s", callback=watch, **given)

    with pytest.raises(LookupError, match="enough"):
        sweep()
    assert "client.lr=0.5,seed=0: completed  train loss 2.000" in capsys.readouterr().err
    sweep()
    assert [x for _, x in seen] == [4, 6, 2, 3.5]
    assert [name for name, _ in seen[1:3]] == ["client.lr=0.5,seed=0", "client.lr=0.25,seed=0"]


@pytest.mark.slow
def test_optuna_prunes_as_the_manual_shows():
    page = (REPOSITORY / "docs/how-to/notebooks.md").read_text()
    example = re.search(r"# tune.py\n(.*?)```", page, re.DOTALL)[1]
    seeded = "create_study(sampler=optuna.samplers.RandomSampler(0), "
    exec(example.replace("create_study(", seeded), names := {})
    states = {trial.state.name for trial in names["study"].trials}
    assert states == {"COMPLETE", "PRUNED"}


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
