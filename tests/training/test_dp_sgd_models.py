"""The models and losses that DP-SGD takes, against Opacus and PyTorch, and those it refuses."""

import copy
import csv
from pathlib import Path

import pytest
import torch
from hub_models import save_tiny
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from support import blobs, write_reviews
from torch import nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector

from fedsim import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:opacus", "ignore:Full backward hook")

RATE = 0.3
WEIGHTS = torch.tensor([1.0, 9.0, 4.5]).double()


def one_client(clip_norm, steps=1):
    """Every sample is in every batch, and there is no noise."""
    keys = {"rounds": 1, "partition.clients": 1, "data.test_fraction": 0}
    keys["client"] = {"epochs": steps, "batch_size": "full", "lr": RATE}
    return keys | {"privacy": {"unit": "sample", "noise_multiplier": 0, "clip_norm": clip_norm}}


def trained(model):
    return [value for value in model.parameters() if value.requires_grad]


def assert_same_weights(model, wanted, tolerance=1e-6):
    found = parameters_to_vector(trained(model))
    wanted = wanted if isinstance(wanted, torch.Tensor) else parameters_to_vector(trained(wanted))
    torch.testing.assert_close(found, wanted, rtol=0, atol=tolerance)


def after_opacus(model, loss_of, samples, clip_norm, steps, reduction="mean"):
    wrapped = GradSampleModule(model.train(), loss_reduction=reduction)
    optimizer = DPOptimizer(
        torch.optim.SGD(trained(model), RATE),
        noise_multiplier=0,
        max_grad_norm=clip_norm,
        expected_batch_size=samples,
        loss_reduction=reduction,
    )
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(wrapped).backward()
        norms = torch.cat([g.flatten(1) for g in optimizer.grad_samples], dim=1).norm(dim=1)
        optimizer.step()
    assert norms.min() < clip_norm < norms.max()
    return model


def after_clipping(model, losses, clip_norm):
    gradients = [parameters_to_vector(torch.autograd.grad(loss, trained(model))) for loss in losses]
    clipped = [gradient / max(1, gradient.norm() / clip_norm) for gradient in gradients]
    return parameters_to_vector(trained(model)) - RATE * torch.stack(clipped).mean(dim=0)


def linear():
    torch.manual_seed(0)
    return nn.Linear(5, 3).double()


def unbalanced():
    """The classes have 9, 1 and 2 samples in twelve, which `WEIGHTS` balance."""
    return blobs(24)[0].double(), torch.tensor([0] * 9 + [1, 2, 2]).repeat(2)


# Losses


@pytest.mark.parametrize(
    ("backend", "loss"),
    [
        ("vmap", nn.CrossEntropyLoss(WEIGHTS)),
        ("loop", nn.CrossEntropyLoss(WEIGHTS / 1000, label_smoothing=0.1)),
        ("auto", lambda scores, y: functional.nll_loss(scores.log_softmax(1), y, WEIGHTS)),
    ],
)
@pytest.mark.cpu
def test_weights_that_balance_the_classes_give_the_plain_step(backend, loss, run):
    model, (inputs, labels) = linear(), unbalanced()
    keys = one_client(1e6) | {"runtime.backend": backend}
    found = run(keys, model=model, data=(inputs, labels), loss=loss).model
    assert_same_weights(found, after_clipping(model, [loss(model(inputs), labels)], 1e6))


@pytest.mark.parametrize("backend", ["vmap", "loop"])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_weighted_loss_is_clipped_as_opacus_clips_its_terms(backend, reduction, run):
    model, (inputs, labels) = linear(), unbalanced()
    keys = one_client(2, steps=3) | {"runtime.backend": backend}
    loss = nn.CrossEntropyLoss(WEIGHTS, reduction=reduction)
    found = run(keys, model=model, data=(inputs, labels), loss=loss).model

    def loss_of(wrapped):
        terms = functional.cross_entropy(wrapped(inputs), labels, WEIGHTS, reduction="none")
        return terms.sum() if reduction == "sum" else terms.mean() / WEIGHTS[labels].mean()

    assert_same_weights(found, after_opacus(model, loss_of, 24, 2, 3, reduction), 1e-5)


def test_class_weights_hold_between_samples_with_a_label_for_each_position(run):
    torch.manual_seed(0)
    model, inputs = nn.Conv1d(2, 3, 1).double(), torch.randn(8, 2, 3).double()
    labels, loss = unbalanced()[1].view(8, 3), nn.CrossEntropyLoss(WEIGHTS)
    found = run(one_client(1e6), model=model, data=(inputs, labels), loss=loss).model
    assert_same_weights(found, after_clipping(model, [loss(model(inputs), labels)], 1e6))


@pytest.mark.parametrize("penalty", [0, 0.1])
def test_each_sequence_counts_once_whatever_its_length(penalty, run):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 3)).double()
    texts = [torch.randint(1, 9, (2 + row,)) for row in range(8)]
    samples = [{"words": text, "labels": text % 3} for text in texts]

    def loss(scores, labels):
        return functional.cross_entropy(scores.mT, labels) + penalty * scores.square().mean()

    found = run(one_client(1e6), model=model, data=(samples, samples), loss=loss).model
    losses = (loss(model(text[None]), text[None] % 3) for text in texts)
    assert_same_weights(found, after_clipping(model, losses, 1e6))


def test_an_ignored_class_adds_nothing(run):
    model, (inputs, labels), loss = linear(), unbalanced(), nn.CrossEntropyLoss(ignore_index=2)
    found = run(one_client(1), model=model, data=(inputs, labels), loss=loss).model
    losses = (
        loss(model(x), y) if y != 2 else 0 * model(x).sum()
        for x, y in zip(inputs, labels, strict=True)
    )
    assert_same_weights(found, after_clipping(model, losses, 1))


def weighted_by_hand(scores, labels):
    terms = functional.cross_entropy(scores, labels, reduction="none")
    return (WEIGHTS[labels] * terms).sum() / WEIGHTS[labels].sum()


@pytest.mark.parametrize(
    "loss",
    [
        weighted_by_hand,
        lambda scores, labels: functional.cross_entropy(scores, labels).sqrt(),
        lambda scores, labels: (
            functional.cross_entropy(scores, labels) + (scores @ scores.T).mean()
        ),
    ],
    ids=["weights", "root", "pairs"],
)
def test_a_loss_of_the_whole_batch_is_refused_even_if_a_class_is_rare(loss, run):
    labels = torch.zeros(60, dtype=torch.int64)
    labels[1:3] = torch.tensor([1, 2])
    with pytest.raises(InputError, match="no mean of a term for each sample"):
        run(one_client(1), model=linear(), data=(blobs(60)[0], labels), loss=loss, out="out")
    assert not Path("out").exists()


# Models


class Tagged(nn.Module):
    """Takes words and features. It also returns a hidden state, whose first axis is the layers'."""

    def __init__(self, mix=lambda values: values):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.words = nn.Embedding(9, 4), nn.GRU(4, 4, batch_first=True)
        self.head, self.mix = nn.Linear(9, 3), mix
        self.double()

    def forward(self, words, features):
        _, hidden = self.words(self.embedding(words))
        return self.head(self.mix(torch.cat([hidden[0], features], dim=1))), hidden


def tagged_samples():
    features, labels = blobs(12)
    words = [torch.arange(1, 9).roll(row)[: 2 + row % 5] for row in range(12)]
    columns = zip(words, features.double(), labels, strict=True)
    return [{"words": w, "features": x, "label": y} for w, x, y in columns]


@pytest.mark.parametrize("loss", [None, lambda outputs, y: functional.cross_entropy(outputs[0], y)])
def test_a_model_with_two_inputs_of_any_length_has_each_samples_own_gradient(loss, run):
    model, samples = Tagged(), tagged_samples()
    found = run(one_client(1), model=model, data=(samples, samples), loss=loss).model
    losses = (
        functional.cross_entropy(model(s["words"][None], s["features"][None])[0][0], s["label"])
        for s in samples
    )
    assert_same_weights(found, after_clipping(model, losses, 1))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, values):
        self.seen += values.detach().mean()
        return values


@pytest.mark.parametrize(
    ("mix", "reason"),
    [
        (lambda x: x - x.mean(dim=0), "changes with the others in its batch"),
        (lambda x: x / x.abs().max(), "changes with the others in its batch"),
        (lambda x: x.flip(0), "changes with the others in its batch"),
        (nn.BatchNorm1d(9, track_running_stats=False), "'mix' normalises by its batch's"),
        (Counting(), "carries 'mix.seen' from one batch to the next"),
    ],
)
def test_a_model_that_mixes_samples_is_refused_for_what_it_does(mix, reason, run):
    samples = tagged_samples()
    with pytest.raises(InputError, match=reason):
        run(one_client(1), model=Tagged(copy.deepcopy(mix)), data=(samples, samples))


@pytest.mark.xdist_group("transformers")
@pytest.mark.parametrize(("kind", "clip_norm"), [("gpt2", 0.18), ("bert", 0.731)])
def test_private_lora_takes_the_steps_of_opacus(kind, clip_norm, run):
    from transformers import AutoTokenizer

    write_reviews(Path("reviews.csv"), 12)
    rows = list(csv.DictReader(Path("reviews.csv").read_text().splitlines()))
    keys = {"data.name": "text", "data.path": "reviews.csv", "data.length": 6}
    keys |= {"model.name": save_tiny(kind), "model.lora": {"rank": 2, "alpha": 16}}
    keys |= one_client(clip_norm, steps=3)
    start, found = run(keys | {"rounds": 0}).model, run(keys).model

    tokenizer = AutoTokenizer.from_pretrained("tiny")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = [row["text"] for row in rows]
    batch = tokenizer(texts, padding=True, truncation=True, max_length=6, return_tensors="pt")
    ids, mask = batch["input_ids"], batch["attention_mask"]
    assert not mask.all()

    def loss_of(wrapped):
        scores = wrapped(input_ids=ids, attention_mask=mask).logits
        if kind == "bert":
            return functional.cross_entropy(scores, torch.arange(12) % 2)
        terms = functional.cross_entropy(scores[:, :-1].mT, ids[:, 1:], reduction="none")
        return ((terms * mask[:, 1:]).sum(dim=1) / mask[:, 1:].sum(dim=1)).mean()

    before = [value.detach().clone() for value in trained(start)]
    wanted = after_opacus(start, loss_of, 12, clip_norm, 3)
    for ours, theirs, first in zip(trained(found), trained(wanted), before, strict=True):
        assert (ours - theirs).norm() <= 1e-3 * (theirs - first).norm() + 1e-7
    assert not torch.equal(trained(found)[1], before[1])
