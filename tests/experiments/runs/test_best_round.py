import pytest
import torch
from support import QUADRATIC, Point, assert_identical, blobs, quadratics, weights
from torch import nn

import fedsim
from fedsim.experiments.reports.options import ReportOptions
from fedsim.experiments.reports.study import Study
from fedsim.experiments.reports.summary import when_scored

# From 0, each round halves the way to 8: 4, 6, 7, 7.5, and so on. The validation samples are at 6.
KEYS = QUADRATIC | {"rounds": 8, "client.lr": 0.5}


def overshooting():
    held = {"validation": quadratics([6])["train"], "test": quadratics([5])["train"]}
    return {"model": Point(), "data": quadratics([8]) | held}


def test_the_best_model_is_saved_summarised_and_reported(run):
    result = run(KEYS | {"server.keep_best": True}, **overshooting())
    summary = result.summary
    assert result.model.x.item() == weights(result.folder)["x"].item() == 6
    assert (summary["rounds"], summary["best_round"], summary["test_loss"]) == (8, 2, 0.5)
    assert Study.read(result.folder).compared[0].values("test_loss") == [0.5]
    for at, caption in (("last", "whose model each run kept"), ("last-1", "after the last round")):
        assert caption in when_scored(Study.read(result.folder, ReportOptions(at=at)))


@pytest.mark.parametrize(("every", "rounds", "last"), [(1, 5, 7.75), (2, 6, 7.875)])
def test_a_run_ends_once_its_patience_has_run_out(every, rounds, last, run):
    result = run(KEYS | {"server.patience": 3, "server.evaluate_every": every}, **overshooting())
    assert (result.summary["status"], len(result.metrics)) == ("completed", rounds)
    assert result.model.x.item() == last


@pytest.mark.parametrize("stop_after", [1, 3, 5])
def test_a_resumed_run_keeps_the_same_model_and_ends_in_the_same_round(stop_after, run):
    keys = KEYS | {"server.keep_best": True, "server.patience": 3}
    stopped = run(keys, stop_after=stop_after, **overshooting())
    resumed = fedsim.resume(stopped.folder, quiet=True, **overshooting())
    assert (resumed.summary["status"], resumed.summary["best_round"]) == ("completed", 2)
    assert_identical(resumed.folder, run(keys, **overshooting()).folder)


def test_the_clients_validation_samples_choose_a_model_with_its_buffers(run):
    def network():
        return nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))

    keys = {"partition.validation_fraction": 0.3, "partition.test_fraction": 0.2}
    keys |= {
        "partition.clients": 2,
        "client.lr": 0.5,
        "client.epochs": 3,
        "runtime.backend": "loop",
    }
    kept = run(keys | {"rounds": 8, "server.keep_best": True}, model=network, data=blobs())
    scores = [row["personal_validation_accuracy"] for row in kept.metrics]
    best = scores.index(max(scores)) + 1
    assert kept.summary["best_round"] == best < 8
    short = run(keys | {"rounds": best}, model=network, data=blobs())
    torch.testing.assert_close(weights(kept.folder), weights(short.folder), rtol=0, atol=0)
    assert len({(own.folder / "population.json").read_text() for own in (kept, short)}) == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "never on the test samples"),
        ({"data.validation_fraction": 0.1, "server.best_by": "auc"}, "no validation_auc"),
        ({"partition.validation_fraction": 0.1, "strategy.name": "fedper"}, "their own"),
        ({"partition.validation_fraction": 0.1, "privacy.noise_multiplier": 1}, "no noise covers"),
    ],
)
def test_what_cannot_choose_a_model_is_refused(keys, message, run):
    with pytest.raises(fedsim.InputError, match=message):
        run(keys | {"server.keep_best": True})
