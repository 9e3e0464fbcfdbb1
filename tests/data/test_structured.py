"""Samples with several inputs, of different lengths, or with a target for each position."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from plain_loops import TWINS, assert_same_weights, descended, token_loss, twice
from support import assert_identical
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

import fedsim
from fedsim import InputError
from fedsim.data.lazy.collation import Collation
from fedsim.data.lazy.reader import Reader
from fedsim.data.lazy.survey import survey
from fedsim.training.backends import base

RANDOM = torch.Generator().manual_seed(0)
TEXTS = [torch.randint(1, 9, (2 + row % 5,), generator=RANDOM) for row in range(12)]
IDS = pad_sequence(TEXTS, batch_first=True)
TAGS = [torch.where(text == 8, -100, text % 3) for text in TEXTS]
PADDED_TAGS = pad_sequence(TAGS, batch_first=True, padding_value=-100)
LABELS = torch.arange(12) % 3
NUMBERS = torch.randn(12, 4, generator=RANDOM, dtype=torch.float64)
IMAGES = torch.randn(12, 1, 4, 5, generator=RANDOM, dtype=torch.float64)
MASKS = (IMAGES[:, 0] > 0).long() + (IMAGES[:, 0] > 1).long()


class Tagger(nn.Module):
    def __init__(self, classes=3):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 4), nn.Linear(4, classes)
        self.double()

    def forward(self, ids):
        return self.head(self.embedding(ids))


class Masked(Tagger):
    def forward(self, ids, mask, numbers=0):
        return self.head((self.embedding(ids) * mask[..., None]).sum(dim=1) + numbers)


FORMS = {
    "dict": lambda t, x, y: {"ids": t, "mask": t > 0, "numbers": x, "label": y},
    "lists": lambda t, x, y: {
        "ids": t.tolist(),
        "mask": [1] * len(t),
        "numbers": x,
        "labels": int(y),
    },
    "tuple": lambda t, x, y: ((t, t > 0, x.numpy()), y),
    "dict and target": lambda t, x, y: ({"numbers": x, "mask": t > 0, "ids": t}, y),
}


@pytest.mark.parametrize("form", FORMS)
def test_several_ragged_inputs_train_as_in_a_plain_loop(form, run, caplog):
    samples, model = list(map(FORMS[form], TEXTS, NUMBERS, LABELS)), Masked()
    result = run(TWINS, model=model, data=twice(samples))
    wanted = descended(model, lambda m: functional.cross_entropy(m(IDS, IDS > 0, NUMBERS), LABELS))
    assert_same_weights(result.model, wanted)
    hits = wanted(IDS, IDS > 0, NUMBERS).argmax(dim=1) == LABELS
    assert result.summary["test_accuracy"] == pytest.approx(hits.double().mean().item())
    assert "padded at the end" in caplog.text


def test_a_users_collation_replaces_padding(run):
    def collate(samples):
        texts, labels = zip(*samples, strict=True)
        offsets = torch.tensor([0, *map(len, texts[:-1])]).cumsum(0)
        return (torch.cat(texts), offsets), torch.stack(labels)

    samples, model = list(zip(TEXTS, LABELS, strict=True)), nn.EmbeddingBag(9, 3).double()
    result = run(TWINS, model=model, data=twice(samples, collate=collate))
    inputs, _ = collate(samples)
    assert_same_weights(
        result.model, descended(model, lambda m: functional.cross_entropy(m(*inputs), LABELS))
    )


@pytest.mark.parametrize("loss", [None, token_loss])
@pytest.mark.parametrize("batch", [1, 5])
def test_losses_and_metrics_are_weighted_by_the_scored_tokens(loss, batch, run):
    samples, model = list(zip(TEXTS, TAGS, strict=True)), Tagger()
    keys = TWINS | {"client.evaluation_batch_size": batch, "server.evaluate_clients": True}
    result = run(keys, model=model, data=twice(samples), loss=loss)
    wanted = descended(model, lambda m: token_loss(m(IDS), PADDED_TAGS))
    assert_same_weights(result.model, wanted)
    hits = (wanted(IDS).argmax(dim=2) == PADDED_TAGS)[PADDED_TAGS >= 0]
    for split in ("test", "train"):
        assert result.summary[f"{split}_loss"] == pytest.approx(
            token_loss(wanted(IDS), PADDED_TAGS).item()
        )
        assert result.summary[f"{split}_accuracy"] == pytest.approx(hits.double().mean().item())


def test_a_full_gradient_in_slices_is_that_of_the_mean_over_tokens(run, monkeypatch):
    monkeypatch.setitem(base.CHUNK_BYTES, "cpu", 1)

    class Gradient(fedsim.Strategy):
        def train(self, cohort, z):
            return fedsim.Update({"gradient": cohort.gradient(z)})

        def aggregate(self, server, replies):
            return fedsim.Aggregate(server.model - server.lr * replies.mean("gradient"))

    data, model = twice(list(zip(TEXTS, TAGS, strict=True))), Tagger()
    result = run(TWINS | {"client.batch_size": 5}, model=model, data=data, strategy=Gradient())
    assert_same_weights(result.model, descended(model, lambda m: token_loss(m(IDS), PADDED_TAGS)))


def test_a_batch_with_nothing_to_score_takes_no_step(run):
    labels, model = torch.tensor([-100, 1, -100]), nn.Linear(4, 3).double()
    data = twice(TensorDataset(NUMBERS[:3], labels))
    result = run(TWINS | {"client.batch_size": 1}, model=model, data=data)
    wanted = descended(model, lambda m: functional.cross_entropy(m(NUMBERS[:3]), labels))
    assert_same_weights(result.model, wanted)


@pytest.mark.parametrize("ignored", [-100, 255])
def test_masks_with_ignored_pixels(ignored, run):
    masks, model = MASKS.masked_fill(IMAGES[:, 0] < -1, ignored), nn.Conv2d(1, 3, 1).double()
    keys = TWINS | {"data.ignore_index": ignored}
    result = run(keys, model=model, data=twice(TensorDataset(IMAGES, masks[:, None])))
    loss = nn.CrossEntropyLoss(ignore_index=ignored)
    assert_same_weights(result.model, descended(model, lambda m: loss(m(IMAGES), masks)))


@pytest.mark.parametrize("channels_first", [True, False])
def test_as_many_classes_as_positions_are_told_apart(channels_first, run):
    class Either(Tagger):
        def forward(self, ids):
            return super().forward(ids).mT if channels_first else super().forward(ids)

    model, tags = Either(classes=6), IDS % 6
    result = run(TWINS, model=model, data=twice(TensorDataset(IDS, tags)))
    assert_same_weights(
        result.model, descended(model, lambda m: token_loss(Tagger.forward(m, IDS), tags))
    )


@pytest.mark.parametrize("dtype", [torch.int64, torch.float64])
def test_a_binary_mask_under_the_users_loss(dtype, run):
    def loss(outputs, masks):
        return functional.binary_cross_entropy_with_logits(outputs, masks.double())

    masks, model = (IMAGES > 0.3).to(dtype), nn.Conv2d(1, 1, 1).double()
    result = run(TWINS, model=model, data=twice(TensorDataset(IMAGES, masks)), loss=loss)
    wanted = descended(model, lambda m: loss(m(IMAGES), masks))
    assert_same_weights(result.model, wanted)
    hits = (wanted(IMAGES) > 0) == masks.bool()
    assert result.summary["test_accuracy"] == pytest.approx(hits.double().mean().item())


def test_a_smoothed_loss_still_gives_the_accuracy_and_one_of_features_does_not(run, caplog):
    data, model = twice(TensorDataset(IMAGES, MASKS)), nn.Conv2d(1, 3, 1).double()
    result = run(TWINS, model=model, data=data, loss=nn.CrossEntropyLoss(label_smoothing=0.2))
    hits = result.model(IMAGES).argmax(dim=1) == MASKS
    assert result.summary["test_accuracy"] == pytest.approx(hits.double().mean().item())
    other = run(TWINS, model=model, data=data, loss=lambda o, t: (o.sum(dim=1) - t).square().mean())
    assert "test_accuracy" not in other.summary
    assert "No accuracy" in caplog.text


def test_ragged_numbers_are_scored_without_their_padding(run):
    samples, model = [(text, text.double() / 9) for text in TEXTS], Tagger(classes=1)
    result = run(TWINS, model=model, data=twice(samples))

    def error(m):
        return (m(IDS)[..., 0] - IDS.double() / 9)[IDS > 0].square().mean()

    assert_same_weights(result.model, wanted := descended(model, error))
    assert result.summary["test_rmse"] == pytest.approx(error(wanted).item() ** 0.5)


def test_a_module_that_returns_its_loss_is_trained_on_that(run):
    class Language(Tagger):
        def forward(self, ids, labels=None):
            scores = super().forward(ids)
            shifted = None if labels is None else token_loss(scores[:, :-1], labels[:, 1:])
            return {"loss": shifted, "logits": scores}

    model, labels = Language(classes=9), IDS.masked_fill(IDS == 0, -100)
    samples = [{"ids": text, "labels": text} for text in TEXTS]
    result = run(TWINS | {"client.evaluation_batch_size": 5}, model=model, data=twice(samples))
    assert_same_weights(result.model, wanted := descended(model, lambda m: m(IDS, labels)["loss"]))
    perplexity = math.exp(wanted(IDS, labels)["loss"].item())
    assert result.summary["test_perplexity"] == pytest.approx(perplexity)


def test_a_dict_of_one_input_keeps_the_batched_back_end_and_may_name_the_client(capsys):
    samples = [{"x": x, "y": y, "site": "ab"[y > 0]} for x, y in zip(NUMBERS, LABELS, strict=True)]
    keys = {"data.target": "y", "partition.kind": "column", "partition.column": "site", "rounds": 1}
    fedsim.run({}, overrides=keys | {"data.test_fraction": 0}, data=samples)
    summary = capsys.readouterr().err
    assert f"training    {'fused' if torch.cuda.is_available() else 'compiled'}" in summary
    assert "2, column, with 4 to 8 samples" in summary


@pytest.mark.parametrize(
    "more",
    [
        {"strategy.name": "fedadmm-insa", "client.epochs": 3},
        {
            "privacy.noise_multiplier": 0.1,
            "privacy.noise_at": "client",
            "privacy.noise_seed": 0,
            "compression.kind": "top-k",
        },
        {"adversary.kind": "label-flip", "selection.kind": "random", "selection.points": 2},
    ],
)
def test_such_a_run_resumes_to_the_same_bits(more, run):
    live = {"model": Tagger(), "data": list(zip(TEXTS, TAGS, strict=True))}
    keys = {"rounds": 3, "partition.clients": 3, "client.batch_size": 2} | more
    stopped = run(keys, stop_after=1, **live)
    assert_identical(
        fedsim.resume(stopped.folder, quiet=True, **live).folder, run(keys, **live).folder
    )


def test_a_function_keeps_arguments_that_are_named_like_newer_keys(run):
    Path("own.py").write_text(
        "import torch\n"
        "def data(augment, target='a', collate=0, test_size=0):\n"
        "    assert (augment, target, collate, test_size) == (True, 7, 'no', 0.5)\n"
        "    return torch.randn(20, 2), torch.arange(20) % 2\n"
        "def model(freeze, lora, metrics):\n"
        "    assert (freeze, lora, metrics) == (True, 4, 'x')\n"
        "    return torch.nn.Linear(2, 2)\n"
    )
    data = {"name": "own.py:data", "augment": True, "target": 7, "collate": "no", "test_size": 0.5}
    model = {"name": "own.py:model", "freeze": True, "lora": 4, "metrics": "x"}
    stopped = run(scenario={"rounds": 2, "data": data, "model": model}, stop_after=1)
    assert fedsim.resume(stopped.folder, quiet=True).summary["status"] == "completed"


class Failing(list):
    def __getitem__(self, index):
        return 1 / (index - 7), super().__getitem__(index)[1]


PAIRS = list(zip(NUMBERS, LABELS, strict=True))
TAGGED = list(zip(TEXTS, TAGS, strict=True))


@pytest.mark.parametrize(
    ("samples", "model", "keys", "message"),
    [
        (Failing(PAIRS), None, {}, "training sample 7 failed to load: ZeroDivisionError"),
        ([(x, y, 0) for x, y in PAIRS], None, {}, "a tuple of 3 parts"),
        ([{"x": x, "y": y} for x, y in PAIRS], None, {}, "data.target: .* keys 'x', 'y'"),
        ([(x, "cat") for x, _ in PAIRS], None, {}, "one is 'cat'"),
        ([*PAIRS, (NUMBERS[:2], LABELS[0])], None, {}, "cannot be joined"),
        ([(x, y - 1) for x, y in PAIRS], None, {}, "data.ignore_index"),
        (TAGGED, None, {}, "take a model of your own"),
        (TAGGED, Tagger(classes=2), {}, r"in 3 classes, the module returns \[6, \d, 2\]"),
        (
            [{"ids": t, "more": t, "label": 0} for t in TEXTS],
            Tagger(),
            {},
            "keep only its arguments",
        ),
        (TAGGED, Tagger(), {"partition.kind": "dirichlet"}, "one for each sample"),
        (TAGGED, Tagger(), {"runtime.backend": "vmap"}, "not one tensor of one shape"),
        (TAGGED, Tagger(), {"record.truth": True}, "record.truth"),
        (TAGGED, Tagger(), {"runtime.kind": "processes"}, "cannot be sent"),
    ],
)
def test_a_mistake_is_named_before_training(samples, model, keys, message, run):
    with pytest.raises(InputError, match=message):
        run({"partition.clients": 2} | keys, data=samples, model=model, out="out")
    assert not Path("out").exists()


@pytest.mark.slow
def test_the_bundled_segmentation_is_a_plain_loop_and_resumes(run):
    from fedsim.scenarios import segmentation

    scenes = segmentation.scenes()[0]
    images, masks = map(torch.stack, zip(*(scenes[index] for index in range(8)), strict=True))
    model, keys = segmentation.network().double(), TWINS | {"client.lr": 0.01, "client.steps": 2}
    data = twice(TensorDataset(images, masks))
    result = run(keys | {"partition.clients": None}, "segmentation", model=model, data=data)

    def loss_of(module):
        return functional.cross_entropy(module(images.double()), masks)

    wanted = descended(model, loss_of, steps=2, optimizer=lambda p: torch.optim.AdamW(p, 0.01))
    assert_same_weights(result.model, wanted, 1e-7)
    keys = {"rounds": 2, "data.train_size": 40, "data.test_size": 10}
    resumed = fedsim.resume(run(keys, "segmentation", stop_after=1).folder, quiet=True)
    assert_identical(resumed.folder, run(keys, "segmentation").folder)


def test_a_modules_loss_counts_though_it_begins_as_plain_cross_entropy(run):
    class Penalised(nn.Linear):
        def forward(self, x, label=None):
            scores = super().forward(x)
            penalty = self.training * self.weight.square().sum()
            return {"loss": functional.cross_entropy(scores, label) + penalty, "logits": scores}

    model, samples = Penalised(4, 3).double(), [{"x": x, "label": y} for x, y in PAIRS]
    result = run(TWINS, model=model, data=twice(samples))
    assert_same_weights(result.model, descended(model, lambda m: m(NUMBERS, LABELS)["loss"]))


def test_a_loss_that_would_train_on_padding_is_refused(run):
    def masked(outputs, targets):
        return (outputs[..., 0] - targets)[targets != -100].square().mean()

    live = {"data": twice([(text, text / 9) for text in TEXTS]), "model": Tagger(classes=1)}
    with pytest.raises(InputError, match="padded with -100"):
        run(TWINS, loss=lambda o, t: functional.mse_loss(o[..., 0], t), **live)
    assert_same_weights(run(TWINS, loss=masked, **live).model, run(TWINS, **live).model)


def test_a_collation_that_sorts_leaves_each_sample_its_label():
    def collate(samples):
        texts, labels = zip(*sorted(samples, key=lambda s: len(s[0])), strict=True)
        return pad_sequence(texts, batch_first=True), torch.stack(labels)

    reader = Reader(list(zip(TEXTS, LABELS, strict=True)), Collation(collate=collate))
    assert torch.equal(survey(reader, None).store.labels, LABELS)


@pytest.mark.parametrize("value", [np.uint16(3000), np.float32(0.75), np.True_, np.uint8(7)])
def test_a_picture_keeps_its_values(value):
    batch = Collation()([(Image.fromarray(np.full((2, 3), value)), 0)])
    assert batch.inputs.tolist() == [[[[value] * 3] * 2]]


def test_a_list_of_tuples_of_numbers_is_rows_of_inputs(run):
    as_lists = list(map(tuple, NUMBERS.tolist())), LABELS.tolist()
    keys = {"rounds": 1, "partition.clients": 2}
    assert_identical(run(keys, data=as_lists).folder, run(keys, data=(NUMBERS, LABELS)).folder)
