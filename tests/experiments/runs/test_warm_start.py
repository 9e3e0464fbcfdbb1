import shutil

import pytest
import torch
from support import assert_identical, blobs, invoke, weights, write_reviews
from torch import nn

import fedsim

WHOLE_BATCHES = {"client.batch_size": "full", "partition.clients": 2, "runtime.backend": "loop"}


def normalised():
    return nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)).double()


def test_two_runs_in_a_row_are_one_long_run_and_the_second_resumes_without_the_first(run):
    given = {"model": normalised, "data": blobs()}
    first = run(WHOLE_BATCHES | {"rounds": 2}, **given).folder
    keys = WHOLE_BATCHES | {"rounds": 2, "model.start_from": str(first)}
    second, stopped = run(keys, **given).folder, run(keys, stop_after=1, **given).folder
    long = run(WHOLE_BATCHES | {"rounds": 4}, **given).folder
    torch.testing.assert_close(weights(second), weights(long), rtol=0, atol=1e-12)
    shutil.rmtree(first)
    assert_identical(fedsim.resume(stopped, quiet=True, **given).folder, second)


@pytest.mark.slow
def test_other_data_gets_the_earlier_vocabulary(run, tmp_path):
    write_reviews(tmp_path / "a.csv", 40)
    (tmp_path / "b.csv").write_text("text,label\n" + "great new,positive\nawful,negative\n" * 9)
    keys = {"data.name": "text", "data.length": 8, "rounds": 0, "partition.clients": 2}
    first = run(keys | {"data.path": "a.csv"}).folder
    second = run(keys | {"data.path": "b.csv", "model.start_from": str(first)}).folder
    assert (second / "vocabulary.txt").read_text() == (first / "vocabulary.txt").read_text()


@pytest.mark.parametrize(
    "adapted",
    [{"model.freeze": ["1.*"]}, pytest.param({"model.lora.rank": 2}, marks=pytest.mark.slow)],
)
def test_weights_that_are_now_frozen_are_the_earlier_ones_and_are_saved(adapted, run, tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch.nn import *\nnet = lambda: Sequential(Flatten(), Linear(64, 8), Linear(8, 10))"
    )
    keys = {"model.name": "net.py:net", "rounds": 1}
    first = run(keys)
    keys |= adapted | {"rounds": 0}
    second = run(keys | {"model.start_from": str(first.folder)})
    third = run(keys | {"model.start_from": str(second.folder)})
    images = torch.randn(3, 1, 8, 8)
    for later in (second, third):
        torch.testing.assert_close(fedsim.load_model(later.folder)(images), first.model(images))


def test_what_cannot_be_started_from_is_refused_and_privacy_names_the_rest(run):
    keys = {"rounds": 0, "model.start_from": str(run({"rounds": 0}).folder)}
    with pytest.raises(fedsim.InputError, match="start_from: that run trained another model"):
        run(keys | {"model.hidden": [3]})
    with pytest.raises(fedsim.InputError, match=r"start_from: .* is not a run folder"):
        run({"model.start_from": "nowhere"})
    start = f"--set=model.start_from={keys['model.start_from']}"
    assert "does not carry" in invoke("deploy", "init", "demo", "--server=localhost", start).stderr
    private = run(keys | {"privacy.noise_multiplier": 1}).summary["privacy"]
    assert any("start_from" in line for line in private["uncovered"])


def test_another_seed_gets_a_notice_since_it_holds_out_other_samples(run, caplog):
    run({"rounds": 0, "seed": 1, "model.start_from": str(run({"rounds": 0}).folder)})
    assert "another seed" in caplog.text


@pytest.mark.slow
def test_a_sweep_notices_that_the_earlier_run_has_trained_on(run):
    first = run({"rounds": 1}).folder
    keys = {"rounds": 0, "model.start_from": str(first), "runtime.workers": 1}
    fedsim.sweep({}, overrides=keys, out="sweep", quiet=True)
    fedsim.resume(first, overrides={"rounds": 2}, quiet=True)
    with pytest.raises(fedsim.InputError, match=r"before the model in model\.start_from changed"):
        fedsim.sweep({}, overrides=keys, out="sweep", quiet=True)
