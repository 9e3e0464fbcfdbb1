"""What a Hugging Face data set's columns mean. The answers are transformers' own."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hub_models import save_checkpoint, tiny_model
from PIL import Image
from support import assert_identical

import fedsim
from fedsim import InputError

pytestmark = pytest.mark.xdist_group("transformers")

TEXTS = ["plot", "the film", "great actors", "the awful music plots", "yes", "no no films"]
UNTRAINED = {"rounds": 0, "partition.clients": 2, "data.name": "hf:copy"}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hub-cache")


def rows(classes=None, **columns):
    """`classes` name the numbers in the last column."""
    from datasets import ClassLabel, Dataset, List

    table, last = Dataset.from_dict(columns), list(columns)[-1]
    if classes is None:
        return table
    kind = ClassLabel(names=list(classes))
    return table.cast_column(last, List(kind) if isinstance(columns[last][0], list) else kind)


def save(train, test=None):
    from datasets import DatasetDict

    DatasetDict(train=train, test=test or train).save_to_disk("copy")


def assert_loss(result, model, **batch):
    assert result.summary["test_loss"] == pytest.approx(model(**batch).loss.item(), rel=1e-5)


def stored_spec(result):
    return json.loads((result.folder / "run.json").read_text())["data"]


@pytest.mark.parametrize(("known", "order"), [(None, "zxy"), ("yzx", "yzx")])
def test_classes_keep_the_order_of_the_head_or_else_of_the_data_set(known, order, run):
    """The test split lacks a class, and has numbered the others itself."""
    model = tiny_model("BertForSequenceClassification", known, num_labels=3)
    name, tokenizer = save_checkpoint(model)
    save(rows("zxy", text=TEXTS, label=[0, 1, 2] * 2), rows("xy", text=TEXTS, label=[0, 1] * 3))
    result = run(UNTRAINED | {"model.name": name})
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    assert_loss(result, model, **batch, labels=torch.tensor([order.index(c) for c in "xy" * 3]))
    assert list(result.model.config.id2label.values()) == list(order)


def test_scores_are_a_regression(run):
    model = tiny_model("BertForSequenceClassification", num_labels=1)
    name, tokenizer = save_checkpoint(model)
    scores = [0.5, 4.0, 2.25, 0.5, 3.0, 1.0]
    save(rows(text=TEXTS, label=scores))
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    assert_loss(run(UNTRAINED | {"model.name": name}), model, **batch, labels=torch.tensor(scores))


@pytest.mark.parametrize("form", ["classes", "names", "indicators"])
def test_lists_of_labels_are_scored_each_by_itself(form, run):
    model = tiny_model("BertForSequenceClassification", "cab")
    name, tokenizer = save_checkpoint(model)
    lists = ["ab", "", "c", "abc", "b", "ca"]
    wanted = torch.tensor([[float(label in own) for label in "cab"] for own in lists])
    save(
        {
            "classes": rows("abc", text=TEXTS, labels=[[*map("abc".index, own)] for own in lists]),
            "names": rows(text=TEXTS, labels=list(map(list, lists))),
            "indicators": rows(text=TEXTS, labels=wanted.long().tolist()),
        }[form]
    )
    keys = UNTRAINED | {"model.name": name}
    result, batch = run(keys), tokenizer(TEXTS, padding=True, return_tensors="pt")
    assert_loss(result, model, **batch, labels=wanted)
    right = (model(**batch).logits > 0) == wanted
    assert result.summary["test_accuracy"] == pytest.approx(right.float().mean().item())
    config = result.model.config
    assert (config.id2label[0], config.problem_type) == ("c", "multi_label_classification")
    stopped, unbroken = run(keys | {"rounds": 2}, stop_after=1), run(keys | {"rounds": 2})
    assert_identical(fedsim.resume(stopped.folder, quiet=True).folder, unbroken.folder)


@pytest.mark.parametrize("inputs", ["image", "text"])
def test_a_built_in_model_learns_lists_of_labels(inputs, run):
    lists = [[], [0], [1], [0, 1]] * 4
    cells = {
        "image": [
            Image.fromarray(np.uint8([[255 * (0 in own), 255 * (1 in own)]])) for own in lists
        ],
        "text": [" ".join(["film", *(["plot", "music"][n] for n in own)]) for own in lists],
    }
    save(rows("ab", **{inputs: cells[inputs]}, labels=lists))
    keys = UNTRAINED | {"rounds": 8, "client.optimizer": "adam", "client.lr": 0.02}
    keys |= {"client.batch_size": 4} | ({"data.length": 3} if inputs == "text" else {})
    result = run(keys | {"model.name": {"image": "mlp", "text": "transformer"}[inputs]})
    assert result.summary["test_accuracy"] == 1


@pytest.mark.parametrize("has_names", [True, False])
def test_each_words_tag_is_scored_at_its_first_token_by_the_heads_own_output(has_names, run):
    model = tiny_model("BertForTokenClassification", ["NOUN", "O", "ADJ"])
    name, tokenizer = save_checkpoint(model)
    words, tags = [["great", "actors", "yes"], ["films"]] * 2, [[1, 2, 0], [2]] * 2
    if has_names:
        save(rows(["O", "ADJ", "NOUN"], id=list("abcd"), tokens=words, tags=tags))
    else:
        save(rows(tokens=[*words, ["no"]], labels=[[2, 0, 1], [0]] * 2 + [[-100]]))
    batch = tokenizer(words[:2], is_split_into_words=True, padding=True, return_tensors="pt")
    labels = torch.tensor([[2, 0, -100, 1, -100], [0, -100, -100, -100, -100]])
    assert_loss(run(UNTRAINED | {"model.name": name}), model, **batch, labels=labels)


def test_a_tokenised_data_set_brings_its_mask_and_its_segments(run):
    model = tiny_model("BertForSequenceClassification")
    name, tokenizer = save_checkpoint(model)
    batch = tokenizer(TEXTS, TEXTS[::-1], padding=True, return_token_type_ids=True)
    save(rows(**batch, labels=[0, 1] * 3))
    tensors = batch.convert_to_tensors("pt")
    result = run(UNTRAINED | {"model.name": name})
    assert_loss(result, model, **tensors, labels=torch.tensor([0, 1] * 3))


def test_token_ids_without_labels_are_their_own_but_for_the_padding(run):
    model = tiny_model("LlamaForCausalLM")
    name, tokenizer = save_checkpoint(model)
    batch = tokenizer([f"{text} [END]" for text in TEXTS], padding=True)
    save(rows(**batch))
    batch = batch.convert_to_tensors("pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    assert_loss(run(UNTRAINED | {"model.name": name}), model, **batch, labels=labels)


@pytest.mark.parametrize("keys", [{}, {"data.input": "q", "data.target": "a"}])
def test_a_prompts_answer_is_scored_and_is_in_no_file_of_the_run(keys, run):
    model = tiny_model("LlamaForCausalLM")
    name, tokenizer = save_checkpoint(model)
    prompt, answer = keys.values() or ("prompt", "completion")
    save(rows(**{prompt: ["the film"] * 6, answer: TEXTS}))
    batch = tokenizer(
        [f"the film {text} [END]" for text in TEXTS], padding=True, return_tensors="pt"
    )
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    labels[:, :2] = -100
    result = run(UNTRAINED | keys | {"model.name": name})
    assert_loss(result, model, **batch, labels=labels)
    assert "great actors" not in (result.folder / "run.json").read_text()


@pytest.mark.parametrize(
    ("architecture", "columns", "keys", "message"),
    [
        ("LlamaForCausalLM", {"label": [0.5] * 6}, {"data.task": "regression"}, "no regression"),
        ("BertModel", {"label": list("ab") * 3}, {"data.task": "regression"}, "takes numbers"),
        (
            "BertModel",
            {"label": [["a"], ["b"]] * 3},
            {"data.task": "regression"},
            "lists of labels",
        ),
        ("BertModel", {"label": [[3], [0, 2]] * 3}, {}, r"List\(ClassLabel\)"),
        ("BertModel", {"label": [0, 1] * 3}, {"data.subset": "en"}, "data.subset"),
        ("BertModel", {"label": [0.5, float("nan")] * 3}, {}, "3 rows .* have no 'label'"),
        ("BertModel", {"label": [{"start": 1}] * 6}, {}, "records of several fields"),
        ("BertModel", {"label": ["0.5", "1.5", "#DIV/0!"] * 2}, {}, "one label is '#DIV/0!'"),
        ("BertForMaskedLM", {}, {}, "language-model"),
        ("T5ForConditionalGeneration", {"say": TEXTS}, {}, "data.target: say which"),
        (
            "BertForMaskedLM",
            {"say": TEXTS},
            {"data.target": "say", "model.task": "language-model"},
            "from the texts alone",
        ),
    ],
)
def test_what_cannot_be_obeyed_is_refused(architecture, columns, keys, message, run):
    save(rows(text=TEXTS, **columns))
    with pytest.raises(InputError, match=message):
        run(UNTRAINED | keys | {"model.name": save_checkpoint(tiny_model(architecture))[0]})


@pytest.mark.parametrize("path", ["copy", "copy/train.csv", "excel.csv", "packed.csv.gz"])
def test_a_csv_file_keeps_its_clients_and_its_classes_as_written(path, run):
    owners, labels = ["7", "07", "7.0"] * 4, ["None", "NA", "null", "Mild"] * 3
    lines = zip(["owner", *owners], ["text", *TEXTS * 2], ["label", *labels], strict=True)
    content = "".join(",".join(cells) + "\n" for cells in lines)
    Path("copy").mkdir()
    Path("copy/train.csv").write_text(content)
    Path("excel.csv").write_text(content.replace(",", ";"), "utf-16", newline="\r\n")
    Path("packed.csv.gz").write_bytes(gzip.compress(content.encode()))
    scenario = {"rounds": 0, "partition": {"kind": "column", "column": "owner"}}
    keys = {"data.name": "hf:some/name", "data.path": path, "data.test_fraction": 0}
    result = run(keys | {"model.name": "transformer"}, scenario)
    assert set(json.loads((result.folder / "run.json").read_text())["sites"]) == set(owners)
    assert set(stored_spec(result)["classes"]) == set(labels)


def test_a_csv_files_scores_may_have_decimal_commas(run):
    model = tiny_model("BertForSequenceClassification", num_labels=1)
    name, tokenizer = save_checkpoint(model)
    Path("scores.csv").write_text("text;label\n" + "plot;1,5\nthe film;2\n" * 3)
    keys = {"model.name": name, "data.path": "scores.csv", "data.test_fraction": 0}
    batch = tokenizer(TEXTS[:2], padding=True, return_tensors="pt")
    wanted = model(**batch, labels=torch.tensor([1.5, 2])).loss.item()
    assert run(UNTRAINED | keys).summary["train_loss"] == pytest.approx(wanted, rel=1e-5)
