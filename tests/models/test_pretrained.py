"""Models of transformers, with and without LoRA, against that library's and peft's own results."""

import csv
import json
import math
import shutil
import sys
from pathlib import Path

import psutil
import pytest
import torch
from hub_models import save_tiny
from plain_loops import descended
from safetensors.torch import load_file
from support import assert_identical, invoke, sets, write_reviews

import fedsim
from fedsim import InputError

pytestmark = pytest.mark.xdist_group("transformers")

TEXT = {"data.name": "text", "data.path": "reviews.csv", "data.length": 6, "rounds": 2}
ONE_CLIENT = TEXT | {"partition.clients": 1, "data.test_fraction": 0, "client.batch_size": "full"}
ADAMW = {"client.optimizer": "adamw", "client.lr": 0.01, "client.steps": 2}
LORA = {"model.lora": {"rank": 2, "alpha": 4}}


@pytest.fixture(autouse=True)
def reviews(scratch_folder):
    write_reviews(Path("reviews.csv"), 20)
    return list(csv.DictReader(Path("reviews.csv").read_text().splitlines()))


def encoded(folder, rows, length=6):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = [row["text"] for row in rows]
    batch = tokenizer(texts, padding=True, truncation=True, max_length=length, return_tensors="pt")
    return {name: batch[name] for name in ("input_ids", "attention_mask")}


def as_in_a_plain_loop(result, start, batch, tolerance=2e-5):
    def adamw(parameters):
        return torch.optim.AdamW(parameters, 0.01)

    wanted = descended(start.train(), lambda m: m(**batch).loss, 2, 2, adamw).eval()
    torch.testing.assert_close(
        result.model(**batch).logits, wanted(**batch).logits, rtol=0, atol=tolerance
    )
    return wanted(**batch).loss.item()


def test_lora_on_a_language_model_is_a_plain_peft_loop(reviews, run):
    from peft import AutoPeftModel, PeftModel
    from transformers import AutoModelForCausalLM

    keys = ONE_CLIENT | ADAMW | LORA | {"model.name": save_tiny("gpt2")}
    untrained, result = run(keys | {"rounds": 0}), run(keys | {"client.evaluation_batch_size": 3})
    batch = encoded("tiny", reviews)
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    base = AutoModelForCausalLM.from_pretrained("tiny")
    start = PeftModel.from_pretrained(base, untrained.folder / "adapter", is_trainable=True)
    loss = as_in_a_plain_loop(result, start, batch)
    assert result.summary["train_perplexity"] == pytest.approx(math.exp(loss), rel=1e-5)
    assert result.summary["train_perplexity"] < untrained.summary["train_perplexity"]
    for loaded in (
        AutoPeftModel.from_pretrained(result.folder / "adapter"),
        fedsim.load_model(result.folder),
    ):
        assert loaded(**batch).loss.item() == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("bert", {}),
        ("bert", LORA),
        ("gpt2", {"model.task": "classification", "model.freeze": ["*.wte"]}),
    ],
)
def test_a_classifier_gets_a_head_for_the_data(kind, more, reviews, run):
    keys = ONE_CLIENT | ADAMW | more | {"model.name": save_tiny(kind)}
    start, result = run(keys | {"rounds": 0}).model, run(keys)
    batch = encoded("tiny", reviews)
    batch["labels"] = torch.tensor([row["label"] == "positive" for row in reviews]).long()
    loss = as_in_a_plain_loop(result, start, batch, 1e-3)
    assert result.summary["train_loss"] == pytest.approx(loss, rel=1e-3)
    if "model.lora" in more:
        from peft import PeftModel
        from transformers import AutoModelForSequenceClassification

        base = AutoModelForSequenceClassification.from_pretrained("tiny")
        loaded = PeftModel.from_pretrained(base, result.folder / "adapter")
        torch.testing.assert_close(loaded(**batch).logits, result.model(**batch).logits)


def test_a_label_for_each_token_gets_a_tagging_head(run):
    texts = [torch.arange(2, 4 + row % 5) for row in range(20)]
    samples = [{"input_ids": t, "attention_mask": t > 0, "labels": t % 3} for t in texts]
    keys = ADAMW | {"model.name": save_tiny("bert"), "rounds": 20, "partition.clients": 2}
    result = run(keys, data=samples)
    assert type(result.model).__name__ == "BertForTokenClassification"
    assert result.summary["test_accuracy"] == 1


@pytest.mark.cpu
def test_frozen_weights_are_in_no_file_and_held_once(run):
    addresses = set()

    def note(module, _):
        if type(module).__name__ == "Embedding" and len(module.weight) == 9:
            addresses.add(module.weight.data_ptr())

    keys = TEXT | LORA | {"model.name": save_tiny("gpt2"), "strategy.name": "scaffold"}
    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        result = run(keys | {"partition.clients": 4})
    assert len(addresses) == 1
    for name in ("start", "model"):
        assert all("lora_" in key for key in load_file(result.folder / f"{name}.safetensors"))
    assert len(load_file(result.folder / "checkpoint.safetensors")["model"]) == 2 * 2 * (8 + 24)
    frozen = json.loads((result.folder / "run.json").read_text())["frozen"]
    assert frozen["source"] == str(Path("tiny").resolve())


def test_a_run_resumes_to_the_same_bits_unless_its_frozen_weights_have_changed(run):
    keys = TEXT | LORA | ADAMW | {"model.name": save_tiny("gpt2", resid_pdrop=0.3)}
    keys |= {"partition.clients": 3, "partition.kind": "dirichlet", "client.batch_size": 2}
    stopped, unbroken = run(keys, stop_after=1), run(keys)
    shutil.copytree(stopped.folder, "copy")
    assert_identical(fedsim.resume(stopped.folder, quiet=True).folder, unbroken.folder)
    save_tiny("gpt2", initializer_range=0.5)
    for use in (fedsim.resume, fedsim.load_model):
        with pytest.raises(InputError, match="frozen weights are not those"):
            use("copy")


def test_a_project_with_a_local_model_can_be_moved(run):
    save_tiny("gpt2", "before/tiny")
    Path("before/texts.csv").write_text("text\n" + "the plot\ngreat film music\n" * 5)
    Path("before/study.toml").write_text(
        'rounds = 2\ndata = {name = "text", path = "texts.csv", length = 4}\n'
        'partition.clients = 2\nmodel = {name = "hf:tiny", lora = {}}'
    )
    run(scenario="before/study.toml", out="before/run", stop_after=1)
    Path("before").rename("after")
    assert fedsim.resume("after/run", quiet=True).summary["test_perplexity"] < 10


def test_a_sweep_over_seeds_reports_the_perplexity():
    keys = TEXT | {"model.name": save_tiny("gpt2"), "model.lora.rank": 2, "runtime.workers": 1}
    Path("study.toml").write_text("partition.clients = 2")
    result = invoke("sweep", "study.toml", *sets(keys), "--seeds=2", "--out=sweep")
    assert result.exit_code == 0, result.stderr
    assert "Test perplexity" in result.stdout


def test_no_pickle_is_loaded_and_no_code_is_run(run):
    keys = TEXT | {"model.name": save_tiny("gpt2")}
    config = json.loads(Path("tiny/config.json").read_text())
    Path("tiny/own.py").write_text("open('ran', 'w')")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    Path("tiny/config.json").write_text(json.dumps(config | own))
    with pytest.raises(InputError, match="runs no code"):
        run(keys)
    assert not Path("ran").exists()
    torch.save(load_file("tiny/model.safetensors"), "tiny/pytorch_model.bin")
    Path("tiny/model.safetensors").unlink()
    with pytest.raises(InputError, match="loads no pickles"):
        run(keys)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"model.name": "hf:./nowhere"}, "there is no folder"),
        ({"model.name": "hf:no name"}, "could not be had from the Hugging Face hub"),
        ({"data.length": 17}, "at most 16 tokens"),
        ({"model.lora": {"layers": ["nothing"]}}, "model.lora.layers"),
        ({"model.lora": {"rank": 0}}, "model.lora: should be greater than 0"),
        ({"model.lora": {"r": 4}}, "model.lora.r: .* rank"),
        ({"data.name": "moons", "data.path": None, "data.length": None}, "takes images, or texts"),
    ],
)
def test_a_mistake_is_named(more, message, run):
    with pytest.raises(InputError, match=message):
        run(TEXT | {"model.name": save_tiny("gpt2")} | more)


@pytest.mark.parametrize(
    ("keys", "module", "extra"),
    [
        ({"model.lora": {}}, "peft", "hf"),
        ({"model.name": "timm:resnet18"}, "timm", "vision"),
        ({"data.name": "torchvision:SVHN"}, "torchvision.datasets", "vision"),
        ({"data.name": "hf:some/name"}, "datasets", "datasets"),
    ],
)
def test_a_missing_extra_is_named_with_its_command(keys, module, extra, run, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf'extra `{extra}`. Run: pip install "\w+>='):
        run(keys)


@pytest.mark.slow
def test_distilgpt2_learns_reviews_in_little_memory_and_disk(reference_data):
    from support import COMMAND

    keys = [f"--set=data.path={reference_data}/imdb", "--set=rounds=2", "--out=out"]
    keys += ["--set=server.evaluate_every=1"]
    process, peak = psutil.Popen([*COMMAND, "run", "lora-imdb", *keys]), 0
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        psutil.wait_procs([process], 0.02)
    first, second = map(json.loads, Path("out/metrics.jsonl").read_text().splitlines())
    assert second["test_perplexity"] < first["test_perplexity"]
    assert (second["cohort"], peak < 2e9) == (20, True)
    assert sum(path.stat().st_size for path in Path("out").rglob("*")) < 20e6
