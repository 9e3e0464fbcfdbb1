from pathlib import Path

import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.nn import functional

import fedsim

RANDOM = torch.Generator().manual_seed(0)
INPUTS = torch.randn(200, 4, generator=RANDOM)
KEYS = {"rounds": 1, "client.evaluation_batch_size": 3, "model.metrics": ["auc", "f1"]}


def noisy_labels(classes):
    return (INPUTS + torch.randn(200, 4, generator=RANDOM))[:, :classes].argmax(dim=1)


@pytest.mark.parametrize("classes", [2, 3])
def test_auc_and_f1_are_those_of_the_whole_test_set(classes, run):
    labels = noisy_labels(classes)
    result = run(KEYS, data=((INPUTS, labels),) * 2)
    chances = result.model(INPUTS).detach().double().softmax(dim=1)
    auc = metrics.roc_auc_score(
        labels, chances[:, 1] if classes == 2 else chances, multi_class="ovr"
    )
    f1 = metrics.f1_score(
        labels, chances.argmax(dim=1), average="binary" if classes == 2 else "macro"
    )
    assert (result.summary["test_auc"], result.summary["test_f1"]) == pytest.approx((auc, f1))


def test_they_read_one_logit_as_the_loss_does(run):
    def loss(outputs, targets):
        return functional.binary_cross_entropy_with_logits(outputs[:, 0], targets.float())

    labels = noisy_labels(2)
    result = run(KEYS, data=((INPUTS, labels),) * 2, model=nn.Linear(4, 1), loss=loss)
    logits = result.model(INPUTS).detach()[:, 0]
    assert result.summary["test_auc"] == pytest.approx(metrics.roc_auc_score(labels, logits))
    assert result.summary["test_f1"] == pytest.approx(metrics.f1_score(labels, logits > 0))


def test_a_function_gets_a_whole_split_in_the_targets_own_units(run):
    Path("own.py").write_text(
        "def figures(outputs, targets):\n"
        "    error = (outputs - targets).square().mean().sqrt()\n"
        "    return {'error': error, 'rows': len(targets), 'undefined': float('nan')}\n"
    )
    keys = KEYS | {"model.metrics": "own.py:figures", "data.standardize": True}
    summary = run(keys, data=(INPUTS, 50 + 9 * INPUTS[:, 0])).summary
    assert (summary["status"], summary["test_rows"]) == ("completed", 40)
    assert summary["test_error"] == pytest.approx(summary["test_rmse"], rel=1e-5)


def test_mistakes_are_named_before_training(run):
    Path("own.py").write_text(
        "def broken(outputs, targets):\n    return outputs\nloss = lambda *_: 1"
    )
    for given, data, message in [
        (["acu"], None, "Did you mean 'auc'"),
        (["auc"], (INPUTS, INPUTS[:, 0]), "scores of classes"),
        ("own.py:loss", None, "has a metric 'loss'"),
        ("own.py:broken", None, "returns a number"),
    ]:
        with pytest.raises(fedsim.InputError, match=f"model.metrics: .*{message}"):
            run({"model.metrics": given}, data=data)
