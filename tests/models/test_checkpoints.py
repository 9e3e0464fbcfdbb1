"""A checkpoint keeps its head, its classes and its padding. The answers are transformers' own."""

import csv
import functools
import json
import math
import random
from pathlib import Path

import pytest
import torch
from hub_models import PIECES, save_checkpoint, tiny_model
from support import assert_identical, invoke
from torch.nn import functional

import fedsim
from fedsim import InputError

pytestmark = pytest.mark.xdist_group("transformers")

TEXTS = ["plot", "the film", "great actors", "the awful music plots", "yes", "no no films"] * 2
ANSWERS = ["yes", "no plot", "great films"] * 4
ONE_STEP = {"rounds": 1, "partition.clients": 1, "client.batch_size": "full", "client.lr": 0.1}
ONE_STEP |= {"data.test_fraction": 0}


def table(**columns):
    with Path("texts.csv").open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return ONE_STEP | {"data.name": "text", "data.path": "texts.csv"}


def assert_took_one_step(result, start, batch):
    """From `start`, on the loss that transformers gives this batch."""
    start(**batch).loss.backward()
    torch.optim.SGD(start.parameters(), 0.1).step()
    assert type(result.model) is type(start)
    torch.testing.assert_close(result.model.state_dict(), start.state_dict())
    assert result.summary["train_loss"] == pytest.approx(start(**batch).loss.item(), rel=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_each_class_keeps_its_output_however_the_data_lists_them(seed, run):
    draw = random.Random(seed)
    known = draw.sample(["SAD", "JOY", "ANGER", "FEAR"], 4)
    present = draw.sample(known, 2 + seed % 3)
    labels = [present[row % len(present)] for row in range(len(TEXTS))]
    model = tiny_model("BertForSequenceClassification", known)
    name, tokenizer = save_checkpoint(model)
    result = run(table(text=TEXTS, label=map(str.lower, labels)) | {"model.name": name})
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    assert_took_one_step(
        result, model, {**batch, "labels": torch.tensor([*map(known.index, labels)])}
    )
    printed = csv.DictReader(invoke("predict", result.folder, "texts.csv").stdout.splitlines())
    wanted = [known[number] for number in model(**batch).logits.argmax(dim=1)]
    assert [row["prediction"].upper() for row in printed] == wanted


@pytest.mark.parametrize(
    ("labels", "outputs", "is_mentioned"),
    [
        ("012", ["c", "a", "b"], False),
        ("axc", ["c", "a", "x"], True),
        ("xyz", ["x", "y", "z"], True),
        ("abcd", ["a", "b", "c", "d"], True),
    ],
)
def test_the_model_names_its_outputs(labels, outputs, is_mentioned, run, caplog):
    name, _ = save_checkpoint(tiny_model("BertForSequenceClassification", "cab"))
    keys = table(text=TEXTS, label=(labels * 4)[:12]) | {"model.name": name, "rounds": 0}
    config = fedsim.load_model(run(keys).folder).config
    assert list(config.id2label.values()) == outputs
    assert ("its head was trained for c, a, b" in caplog.text) == is_mentioned


def test_a_run_resumes_in_the_checkpoints_order_unless_the_tokeniser_changed(run):
    name, _ = save_checkpoint(tiny_model("BertForSequenceClassification", "cab"))
    keys = table(text=TEXTS, label="ac" * 6) | {"model.name": name, "rounds": 2}
    stopped, unbroken = run(keys, stop_after=1), run(keys)
    assert_identical(fedsim.resume(stopped.folder, quiet=True).folder, unbroken.folder)
    stored = json.loads(Path("tiny/tokenizer.json").read_text())
    stored["model"]["vocab"] |= {"yes": PIECES.index("no"), "no": PIECES.index("yes")}
    Path("tiny/tokenizer.json").write_text(json.dumps(stored))
    assert "tokeniser is not the one" in invoke("predict", stopped.folder, "texts.csv").stderr


@pytest.mark.parametrize("family", ["Roberta", "Llama"])
@pytest.mark.parametrize("form", ["pairs", "dicts", "padded"])
@pytest.mark.parametrize("is_by_name", [True, False])
def test_a_text_scores_in_a_batch_as_it_does_alone(family, form, is_by_name, run):
    padding = 1 if family == "Roberta" else 2
    model = tiny_model(f"{family}ForSequenceClassification", pad_token_id=padding)
    texts = [torch.arange(5, 6 + row % 7) for row in range(10)]
    labels = torch.arange(10) % 2
    samples = {
        "pairs": list(zip(texts, labels, strict=True)),
        "dicts": [{"input_ids": t, "labels": y} for t, y in zip(texts, labels, strict=True)],
        "padded": (torch.nn.utils.rnn.pad_sequence(texts, True, padding), labels),
    }[form]
    keys = ONE_STEP | ({"model.name": save_checkpoint(model)[0]} if is_by_name else {})
    result = run(keys, data=samples, **{} if is_by_name else {"model": model})
    alone = functional.cross_entropy(torch.cat([model(t[None]).logits for t in texts]), labels)
    alone.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    torch.testing.assert_close(result.model.state_dict(), model.state_dict())


def test_a_decoder_learns_the_answers_and_not_the_prompts(run):
    model = tiny_model("LlamaForCausalLM")
    name, tokenizer = save_checkpoint(model)
    keys = table(ask=TEXTS, say=ANSWERS) | {"data.text": "ask", "data.target": "say"}
    whole = [f"{text} {answer} [END]" for text, answer in zip(TEXTS, ANSWERS, strict=True)]
    batch = tokenizer(whole, padding=True, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for row, text in zip(labels, TEXTS, strict=True):
        row[: len(tokenizer.tokenize(text))] = -100
    assert_took_one_step(run(keys | {"model.name": name}), model, {**batch, "labels": labels})


def test_a_long_prompt_leaves_room_for_its_answer(run):
    model = tiny_model("LlamaForCausalLM")
    keys = table(text=["the " * 30] * 6, say=["yes"] * 6) | {"data.target": "say", "data.length": 5}
    ids = torch.tensor([[PIECES.index(piece) for piece in ("the", "the", "the", "yes", "[END]")]])
    batch = {"input_ids": ids, "labels": ids.masked_fill(ids == PIECES.index("the"), -100)}
    assert_took_one_step(run(keys | {"model.name": save_checkpoint(model)[0]}), model, batch)


@pytest.mark.parametrize("form", ["texts", "pairs"])
def test_t5_writes_the_answers_with_its_decoder(form, run):
    model = tiny_model("T5ForConditionalGeneration")
    name, tokenizer = save_checkpoint(model)
    if form == "texts":
        result = run(table(text=TEXTS, summary=ANSWERS) | {"model.name": name})
        loss = result.summary["train_loss"]
        assert result.summary["train_perplexity"] == pytest.approx(math.exp(loss))
    else:
        asked, said = (map(torch.tensor, tokenizer(t)["input_ids"]) for t in (TEXTS, ANSWERS))
        result = run(ONE_STEP | {"model.name": name}, data=list(zip(asked, said, strict=True)))
    batch = tokenizer(TEXTS, text_target=ANSWERS, padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    assert_took_one_step(result, model, batch)


def test_a_masked_model_keeps_its_head_for_labels_that_are_tokens(run):
    from transformers import DataCollatorForLanguageModeling

    model = tiny_model("BertForMaskedLM")
    name, tokenizer = save_checkpoint(model)
    collate = DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5)
    batch = collate([tokenizer(text) for text in TEXTS])
    samples = [{key: rows[row] for key, rows in batch.items()} for row in range(len(TEXTS))]
    assert_took_one_step(run(ONE_STEP | {"model.name": name}, data=samples), model, batch)


@pytest.mark.cpu
def test_a_masked_model_gets_its_texts_masked_as_bert_did(run, monkeypatch):
    from transformers import BertForMaskedLM

    name, _ = save_checkpoint(tiny_model("BertForMaskedLM"))
    keys = table(text=["film " * 100] * 100) | {"model.name": name, "rounds": 2}
    with pytest.raises(InputError, match=r'model\.task = "language-model"'):
        run(keys)
    seen, forward = [], BertForMaskedLM.forward

    @functools.wraps(forward)
    def watched(module, **named):
        if module.training:
            seen.append((named["input_ids"], named["labels"]))
        return forward(module, **named)

    monkeypatch.setattr(BertForMaskedLM, "forward", watched)
    result = run(keys | {"model.task": "language-model"})
    (_, earlier), (ids, labels) = seen[-2:]
    chosen, film = labels != -100, PIECES.index("film")
    assert not torch.equal(earlier.sum(dim=0), labels.sum(dim=0))
    assert set(labels[chosen].tolist()) == {film}
    assert set(ids[~chosen].tolist()) == {film, PIECES.index("[END]")}
    assert chosen.float().mean() == pytest.approx(0.15, abs=0.015)
    assert (ids[chosen] == PIECES.index("[MASK]")).float().mean() == pytest.approx(0.8, abs=0.04)
    assert "train_perplexity" in result.summary


def test_a_stored_run_keeps_the_head_that_it_began_with(run):
    """Earlier releases gave a masked model a tagger's head, whatever the labels were."""
    name, _ = save_checkpoint(tiny_model("BertForMaskedLM"))
    ids = torch.arange(len(PIECES)).view(7, 2)
    keys = ONE_STEP | {"model.name": name, "model.task": "classification"}
    scenario = run(keys, data=(ids, ids.flip(0))).folder / "scenario.toml"
    scenario.write_text(scenario.read_text().replace('task = "classification"\n', ""))
    assert type(fedsim.load_model(scenario.parent)).__name__ == "BertForTokenClassification"


def test_a_classifier_that_looks_for_a_texts_end_predicts(run):
    name, tokenizer = save_checkpoint(tiny_model("T5ForSequenceClassification", "ba"))
    result = run(table(text=TEXTS, label="ab" * 6) | {"model.name": name})
    printed = csv.DictReader(invoke("predict", result.folder, "texts.csv").stdout.splitlines())
    scores = result.model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits
    assert [row["prediction"] for row in printed] == ["ba"[n] for n in scores.argmax(dim=1)]


def test_a_users_own_classifier_is_refused_if_its_classes_have_another_order(run):
    model = tiny_model("BertForSequenceClassification", "ba")
    with pytest.raises(InputError, match="its outputs are b, a, and the data numbers"):
        run(table(text=TEXTS, label="ab" * 6), model=model)


@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "T5ForConditionalGeneration"])
def test_a_model_that_is_built_without_the_data_has_the_same_loss(architecture, run):
    """So a device builds it."""
    from fedsim.experiments.runs.stored_run import open_run
    from fedsim.models.assembly import assemble_without_data

    name, _ = save_checkpoint(model := tiny_model(architecture))
    ids = torch.arange(2, len(PIECES)).view(6, 2)
    stored = open_run(run(ONE_STEP | {"model.name": name}, data=(ids, ids)).folder)
    built = assemble_without_data(stored.model_scenario({}).model, None, stored.spec, 0)
    torch.testing.assert_close(built.model.with_loss(ids, ids), model(ids, labels=ids).loss)
