"""Adapters train, or are refused; and peft reloads them to the model that was trained."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from hub_models import PIECES, save_checkpoint, tiny_model
from safetensors.torch import load_file
from torch import nn

import fedsim
from fedsim import InputError

pytestmark = pytest.mark.xdist_group("transformers")

TEXTS = ["plot", "the film", "great actors", "the awful music", "yes", "no plots"] * 2
KEYS = {"rounds": 1, "partition.clients": 2, "client.lr": 0.5, "model.lora": {"rank": 2}}


def labelled(classes):
    rows = (f"{text},{classes[row % len(classes)]}\n" for row, text in enumerate(TEXTS))
    Path("texts.csv").write_text("text,label\n" + "".join(rows))
    return KEYS | {"data.name": "text", "data.path": "texts.csv", "data.test_fraction": 0}


def assert_same_outputs(one, other, batch):
    torch.testing.assert_close(one.eval()(**batch).logits, other.eval()(**batch).logits)


@pytest.mark.parametrize(
    ("architecture", "known", "classes", "keeps_its_base"),
    [
        ("BertForMaskedLM", None, ["a", "b", "c"], False),
        ("RobertaForSequenceClassification", ["x", "y"], ["a", "b", "c"], False),
        ("BertForSequenceClassification", ["x", "y"], ["a", "b"], False),
        ("BertForSequenceClassification", ["b", "a"], ["b", "a"], True),
        ("LlamaForCausalLM", None, ["a", "b"], False),
    ],
)
def test_a_classifiers_adapter_loads_with_its_head_and_its_names(
    architecture, known, classes, keeps_its_base, run
):
    from peft import AutoPeftModel
    from transformers import AutoTokenizer

    name, _ = save_checkpoint(tiny_model(architecture, known))
    result = run(labelled(classes) | {"model.name": name, "model.task": "classification"})
    adapter = result.folder / "adapter"
    loaded = AutoPeftModel.from_pretrained(adapter)
    batch = AutoTokenizer.from_pretrained(adapter)(TEXTS, padding=True, return_tensors="pt")
    assert_same_outputs(loaded, result.model, batch)
    assert list(loaded.config.id2label.values()) == classes
    base = json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"]
    assert (f"hf:{base}" == name) == keeps_its_base
    start, end = (load_file(result.folder / f"{file}.safetensors") for file in ("start", "model"))
    head = [key for key in end if "classifier" in key or "score" in key]
    assert head
    assert not any(torch.equal(start[key], end[key]) for key in head)


def test_an_adapter_that_was_taken_elsewhere_loads_as_the_manual_says(run):
    from peft import PeftModel
    from transformers import AutoConfig, AutoModelForSequenceClassification

    name, tokenizer = save_checkpoint(tiny_model("BertForSequenceClassification", ["x", "y"]))
    result = run(labelled("abc") | {"model.name": name})
    shutil.move(result.folder / "adapter", "adapter")
    base = AutoModelForSequenceClassification.from_pretrained(
        "tiny", config=AutoConfig.from_pretrained("adapter/base"), ignore_mismatched_sizes=True
    )
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    assert_same_outputs(PeftModel.from_pretrained(base, "adapter"), result.model, batch)


def test_the_base_of_an_adapter_takes_no_room_if_its_files_fit(run):
    name, _ = save_checkpoint(tiny_model("BertModel"))
    base = run(labelled("abc") | {"model.name": name}).folder / "adapter/base"
    assert (base / "model.safetensors").samefile("tiny/model.safetensors")


def test_tokens_that_were_added_to_a_checkpoints_tokeniser_get_embeddings(run):
    from peft import AutoPeftModel

    name, tokenizer = save_checkpoint(tiny_model("LlamaForCausalLM"))
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained("tiny")
    Path("texts.csv").write_text("text\n" + "the <tool> plot\n" * 6)
    result = run(KEYS | {"data.name": "text", "data.path": "texts.csv", "model.name": name})
    batch = {"input_ids": torch.tensor([[5, len(PIECES), 6]])}
    loaded = AutoPeftModel.from_pretrained(result.folder / "adapter")
    assert_same_outputs(loaded, result.model, batch)
    assert_same_outputs(fedsim.load_model(result.folder), result.model, batch)


@pytest.mark.parametrize("change", [None, "resized", "trained"])
def test_a_users_own_adapter_holds_the_embeddings_if_they_changed(change, run):
    from peft import LoraConfig, PeftModel, get_peft_model
    from transformers import AutoModelForCausalLM

    save_checkpoint(tiny_model("LlamaForCausalLM"))

    def base():
        model = AutoModelForCausalLM.from_pretrained("tiny")
        model.resize_token_embeddings(20 if change == "resized" else None, mean_resizing=False)
        return model

    model = get_peft_model(base(), LoraConfig(task_type="CAUSAL_LM", r=2))
    model.get_input_embeddings().requires_grad_(change == "trained")
    ids = torch.randint(len(PIECES), (8, 4))
    samples = [{"input_ids": row, "labels": row} for row in ids]
    result = run(KEYS | {"model.lora": None}, model=model, data=samples)
    loaded = PeftModel.from_pretrained(base(), result.folder / "adapter")
    assert_same_outputs(loaded, result.model, {"input_ids": ids})
    saved = load_file(result.folder / "adapter/adapter_model.safetensors")
    assert any("embed_tokens" in key for key in saved) == bool(change)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 1, batch_first=True)
        self.out_proj, self.spare = nn.Linear(4, 2), nn.Linear(4, 2)

    def forward(self, inputs):
        return self.out_proj(self.attention(inputs, inputs, inputs)[0].mean(dim=1))


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (["out_proj"], "adapter on attention.out_proj would never train"),
        (["^out_proj", "spare"], "'\\^out_proj' is no layer"),
    ],
)
def test_an_adapter_that_would_not_train_is_refused(layers, message, run):
    data = torch.randn(12, 3, 4), torch.arange(12) % 2
    with pytest.raises(InputError, match=message):
        run(KEYS | {"model.lora": {"layers": layers}}, model=Mixer(), data=data)


def test_ffa_lora_averages_an_embeddings_adapter_exactly(run):
    """One full step of each client is then one step of gradient descent on all the samples."""
    model = nn.Sequential(nn.Embedding(7, 4), nn.Flatten(), nn.Linear(8, 2)).double()
    ids, labels = torch.randint(7, (12, 2)), torch.arange(12) % 2
    keys = KEYS | {"model.lora": {"rank": 2, "layers": ["0", "2"]}, "strategy.name": "ffa-lora"}
    keys |= {"client.batch_size": "full", "rounds": 2, "data.test_fraction": 0}
    wanted, found = (
        run(keys | more, model=model, data=(ids, labels)).model for more in ({"rounds": 0}, {})
    )
    zeros = [v for name, v in wanted.named_parameters() if "lora_" in name and not v.any()]
    assert len(zeros) == 2
    optimizer = torch.optim.SGD(zeros, 0.5)
    for _ in range(2):
        optimizer.zero_grad()
        nn.functional.cross_entropy(wanted(ids), labels).backward()
        optimizer.step()
    torch.testing.assert_close(found.state_dict(), wanted.state_dict())


@pytest.mark.parametrize("turnpike", [False, True])
def test_a_neural_ode_is_inspected_with_its_adapters(turnpike, run):
    keys = KEYS | {"data.name": "moons", "data.samples": 40, "model.name": "neural-ode"}
    keys |= {"model.lift": 3, "model.pieces": 1, "model.steps": 1, "model.turnpike": turnpike}
    summary = run(keys).summary
    # With one step, the later of its two readouts is the model's own.
    assert summary["model"]["half_depth_loss"] == pytest.approx(summary["test_loss"], rel=1e-5)


def test_lora_trains_the_head_of_a_users_own_classifier(run):
    model = tiny_model("RobertaForSequenceClassification")
    data = torch.randint(5, len(PIECES), (8, 4)), torch.arange(8) % 2
    trained = run(KEYS, model=model, data=data).model.merge_and_unload()
    for name, value in model.classifier.named_parameters():
        assert not torch.equal(trained.classifier.get_parameter(name), value)
