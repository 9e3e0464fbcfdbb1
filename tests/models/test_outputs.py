"""Losses and metrics take a module's outputs for what they are."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

from fedsim import InputError

X = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
CLASS, YES = X.argmax(dim=1), (X[:, 0] > 0).long()
KEYS = {"rounds": 3, "partition.clients": 2, "client.lr": 0.3, "client.epochs": 8}


class Then(nn.Linear):
    def __init__(self, outputs, finish=lambda scores: scores):
        torch.manual_seed(0)
        super().__init__(3, outputs)
        self.finish = finish

    def forward(self, x):
        return self.finish(super().forward(x))


@dataclass
class Output:
    features: torch.Tensor
    logits: torch.Tensor


@pytest.fixture
def trained(run):
    def trained(model, targets, loss=None):
        result = run(KEYS, model=model, data=((X, targets), (X, targets)), loss=loss)
        return result.summary, result.model(X)

    return trained


def flat(loss):
    return lambda outputs, targets: loss(outputs[:, 0], targets.float())


def one_hot_mse(outputs, targets):
    return functional.mse_loss(outputs, functional.one_hot(targets, 3).float())


def largest(scores):
    return scores.argmax(dim=1)


def above(level):
    return lambda scores: (scores > level).squeeze(1).long()


SEVERAL = (X[:, :2] > 0).float()
logistic = functional.binary_cross_entropy_with_logits
ce, bce = functional.cross_entropy, functional.binary_cross_entropy
# name: (model, targets, loss, the outputs' predictions)
READINGS = {
    "logit": (Then(1), YES, flat(nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3.0))), above(0)),
    "probability": (Then(1, torch.sigmoid), YES, flat(bce), above(0.5)),
    "dice": (Then(1, torch.sigmoid), YES, flat(lambda p, t: (p * (1 - 2 * t)).mean()), above(0.5)),
    "least squares": (Then(1), YES, flat(functional.mse_loss), above(0.5)),
    "hinge": (Then(1), YES, flat(lambda s, t: (1 - s * (2 * t - 1)).relu().mean()), above(0)),
    "weighted": (Then(3), CLASS, nn.CrossEntropyLoss(torch.tensor([3.0, 1, 1])), largest),
    "one-hot squares": (Then(3), CLASS, one_hot_mse, largest),
    "distances": (Then(3), CLASS, lambda d, t: ce(-d, t), lambda d: d.argmin(dim=1)),
    "from one": (Then(3), CLASS + 1, lambda s, t: ce(s, t - 1), lambda s: largest(s) + 1),
    "tuple": (Then(3, lambda s: (s, s.sum(dim=1))), CLASS, None, lambda o: largest(o[0])),
    "dict": (
        Then(3, lambda s: {"h": -s, "logits": s}),
        CLASS,
        None,
        lambda o: largest(o["logits"]),
    ),
    "object": (Then(3, lambda s: Output(-s, s)), CLASS, None, lambda o: largest(o.logits)),
    "second": (
        Then(3, lambda s: (-s, s)),
        CLASS,
        lambda o, t: ce(o[1], t),
        lambda o: largest(o[1]),
    ),
    "features first": (
        Then(2, lambda s: (s.repeat(1, 4), s)),
        YES,
        lambda o, t: ce(o[1], t) + 0.01 * (o[0] - t[:, None]).square().mean(),
        lambda o: largest(o[1]),
    ),
    "deep supervision": (
        Then(3, lambda s: [-s, s]),
        CLASS,
        lambda o, t: 0.01 * ce(o[0], t) + ce(o[1], t),
        lambda o: largest(o[1]),
    ),
    "with a mask": (Then(3, lambda s: (s, s > 0, s[:, :0])), CLASS, None, lambda o: largest(o[0])),
    "distribution": (
        Then(3, lambda s: (s, torch.distributions.Normal(s, 1))),
        CLASS,
        lambda o, t: ce(o[0], t) + 0.01 * o[1].mean.square().mean(),
        lambda o: largest(o[0]),
    ),
    "ignored label": (Then(3), CLASS, nn.CrossEntropyLoss(ignore_index=2), largest),
    "balanced by batch": (
        Then(3),
        CLASS,
        lambda s, t: ce(s, t, 1 / t.bincount(minlength=3).clamp(min=1)),
        largest,
    ),
    "float labels": (Then(1), YES.float(), nn.BCEWithLogitsLoss(), above(0)),
    "several labels": (Then(2), SEVERAL, nn.BCEWithLogitsLoss(), above(0)),
    "several probabilities": (Then(2, torch.sigmoid), SEVERAL, bce, above(0.5)),
    "one-hot rows": (Then(3), torch.eye(3)[CLASS], ce, lambda s: torch.eye(3)[largest(s)]),
}


@pytest.mark.parametrize("name", READINGS)
def test_accuracy_reads_the_outputs_as_the_loss_does(name, trained):
    model, targets, loss, predict = READINGS[name]
    summary, outputs = trained(model, targets, loss)
    hits = predict(outputs) == targets
    wanted = (hits.all(dim=1) if name == "one-hot rows" else hits).double().mean().item()
    assert summary["test_accuracy"] == pytest.approx(wanted)
    assert wanted > (0.5 if name == "ignored label" else 0.6)
    assert ("test_rmse" in summary) == (name == "several probabilities")


def test_features_get_no_accuracy(trained, caplog):
    def contrastive(features, labels):
        return (torch.cdist(features, features) * (labels[:, None] == labels)).mean()

    assert "test_accuracy" not in trained(Then(8), CLASS, contrastive)[0]
    assert "No accuracy is reported" in caplog.text


@pytest.mark.parametrize("loss", [nn.L1Loss(), nn.HuberLoss(), nn.PoissonNLLLoss()])
@pytest.mark.parametrize("counts", [CLASS.float(), YES.float()])
def test_only_predictions_get_an_rmse(loss, counts, trained, caplog):
    summary, outputs = trained(Then(1), counts, loss)
    if isinstance(loss, nn.PoissonNLLLoss):
        assert not {"test_rmse", "test_accuracy"} & summary.keys()
        assert "No RMSE is reported" in caplog.text
    else:
        wanted = (outputs[:, 0] - counts).square().mean().sqrt().item()
        assert summary["test_rmse"] == pytest.approx(wanted)


def test_a_tables_labels_of_0_and_1_reach_the_loss_unscaled(run):
    rows = (",".join(map(str, row)) for row in torch.cat([X, SEVERAL], dim=1).tolist())
    Path("t.csv").write_text("\n".join(["a,b,c,p,q", *rows]))
    keys = {"data.name": "table", "data.path": "t.csv", "data.target": ["p", "q"]}
    result = run(KEYS | keys | {"data.test_fraction": 0}, model=Then(2), loss=logistic)
    logits = result.model((X - X.mean(dim=0)) / X.std(dim=0, correction=0))
    assert result.summary["train_loss"] == pytest.approx(logistic(logits, SEVERAL).item(), 1e-5)
    hits = (logits > 0) == SEVERAL
    assert result.summary["train_accuracy"] == pytest.approx(hits.double().mean().item())
    assert hits.double().mean() > 0.8


@pytest.mark.parametrize(
    ("model", "targets", "loss"),
    [
        (Then(1, torch.flatten), X[:, 0], lambda o, t: (o - t).square().mean()),
        (Then(1, torch.flatten), X[:, 0], nn.MSELoss()),
        (Then(1, torch.flatten), X[:, 0], lambda o, t: torch.mean(t * o.exp())),
        (Then(1), YES, lambda o, t: functional.l1_loss(o, t.float())),
    ],
)
def test_a_loss_that_pairs_every_output_with_every_target_is_refused(model, targets, loss, trained):
    with pytest.raises(InputError, match="broadcasts every output against every target"):
        trained(model, targets, loss)


def test_a_loss_may_pair_them_on_purpose(trained):
    summary, outputs = trained(Then(1), X[:, 0], lambda o, t: (o - t.T).abs().mean())
    assert summary["test_loss"] == pytest.approx((outputs - X[:, 0]).abs().mean().item())


RARE = torch.tensor([1, 3] + [1, 2] * 19)


@pytest.mark.parametrize(
    ("model", "targets", "loss", "message"),
    [
        (Then(3), RARE, ce, "Labels count from 0, and the largest here is 3"),
        (Then(3), RARE, None, "Labels count from 0"),
        (Then(2, torch.t), X[:, :2], None, r"returns \[2, 6\]"),
        (Then(5, lambda s: (s, s[:, :3])), CLASS, None, r"of shape \[6, 3\] first"),
    ],
)
def test_outputs_that_do_not_fit_are_refused(model, targets, loss, message, trained):
    with pytest.raises(InputError, match=message):
        trained(model, targets, loss)


def test_integer_features_are_refused_with_the_remedy(run):
    with pytest.raises(InputError, match="return them as floats"):
        run(KEYS, data=(X.long(), CLASS))


@pytest.mark.parametrize(
    ("targets", "flipped", "loss"),
    [(SEVERAL, 1 - SEVERAL, logistic), (torch.eye(3)[CLASS], torch.eye(3)[2 - CLASS], ce)],
)
def test_label_flipping_keeps_binary_targets_labels(targets, flipped, loss, run):
    live = {"model": Then(targets.shape[1]), "loss": loss}
    keys = KEYS | {"rounds": 1}
    adversary = {"adversary.kind": "label-flip", "adversary.clients": 2}
    attacked, honest = (
        run(keys | adversary, data=(X, targets), **live),
        run(keys, data=(X, flipped), **live),
    )
    torch.testing.assert_close(attacked.model.weight, honest.model.weight, rtol=0, atol=0)


@pytest.mark.cpu
def test_two_features_are_not_taken_for_two_scores(trained):
    head = torch.tensor([[1.0, -0.2], [-0.1, 0.1]])
    assert "test_accuracy" not in trained(Then(2), YES, lambda h, t: ce(h @ head, t))[0]


def pinball(share):
    return lambda o, t: torch.maximum(share * (t - o), (share - 1) * (t - o)).mean()


@pytest.mark.parametrize(
    "loss",
    [
        lambda o, t: functional.mse_loss(o[1], t),
        lambda o, t: pinball(0.1)(o[0], t) + pinball(0.5)(o[1], t),
        lambda o, t: (o[1] - t * o[1].log()).mean(),
    ],
)
def test_the_rmse_is_of_the_output_that_predicts(loss, trained):
    model = Then(2, lambda s: functional.softplus(s).split(1, dim=1))
    summary, outputs = trained(model, CLASS.float(), loss)
    wanted = (outputs[1][:, 0] - CLASS).square().mean().sqrt().item()
    assert summary["test_rmse"] == pytest.approx(wanted)
