"""Texts from the updates of Hugging Face decoders, trained in full or with LoRA."""

import random
from pathlib import Path

import pytest
import torch
from fedsim.attacks import attack, infer_membership
from fedsim.attacks.text.assessment import rouge
from safetensors.torch import load_file

WORDS = [f"w{number}" for number in range(400)]


def decoder(family="GPT2"):
    import tokenizers
    import transformers

    torch.manual_seed(0)
    options = {"hidden_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}
    if family == "GPT2":
        options |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    else:
        options |= {"intermediate_size": 256, "tie_word_embeddings": True}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=len(WORDS), bos_token_id=0, eos_token_id=0, initializer_range=0.1, **options
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("lm")
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0").save_pretrained(
        "lm"
    )
    return f"hf:{Path('lm').resolve()}"


def texts(count, shortest=8):
    draw = random.Random(0)
    return [" ".join(draw.sample(WORDS[1:], draw.randint(shortest, 8))) for _ in range(count)]


def scenario(name, lines, **model):
    Path("t.csv").write_text("text\n" + "\n".join(lines))
    return {
        "rounds": 2,
        "data": {
            "name": "text",
            "path": "t.csv",
            "length": 8,
            "train_size": 6,
            "test_fraction": 0.8,
        },
        "partition": {"clients": 2},
        "model": {"name": name, "task": "language-model", **model},
        "client": {"lr": 0.01},
        "server": {"evaluate_every": 0},
        "record": {"rounds": [2], "clients": [0], "truth": True},
    }


@pytest.mark.parametrize("family", ["GPT2", "Llama"])
def test_a_decoder_with_tied_embeddings_gives_its_texts_away_in_order(family, run):
    lines = texts(60, shortest=5)
    result = attack(run({}, scenario(decoder(family), lines)).folder, quiet=True)
    assert [own.removesuffix(" w0") in lines for own in result["texts"]] == [True] * 3
    assert result["rouge_2"] == 1 > 0.1 > result["blind_scores"]["rouge_2"]


ADAMW = {"client": {"optimizer": "adamw", "lr": 0.0005}}
CLIPPED = {"privacy": {"noise_at": "client", "noise_multiplier": 0, "clip_norm": 0.01}}


@pytest.mark.slow
@pytest.mark.parametrize("keys", [ADAMW, ADAMW | CLIPPED])
def test_lora_under_adamw_gives_tokens_and_members_away(keys, run):
    folder = run(keys, scenario(decoder(), texts(200), lora={"rank": 8})).folder
    result = attack(folder, quiet=True)
    used = load_file(folder / "truth/round-2-client-0.safetensors")["inputs"].unique().tolist()
    assert result["word_precision"] == len({*result["words"]} & {*used}) / len(result["words"])
    assert result["word_precision"] > 0.9
    assert result["word_recall"] > 0.6  # five seeds give 0.65 to 0.83
    assert result["blind_scores"]["word_recall"] < 0.3
    assert infer_membership(folder, quiet=True)["auc"] > 0.95


@pytest.mark.parametrize("keys", [{}, ADAMW | CLIPPED])
def test_loras_first_step_says_why_it_shows_nothing(keys, run):
    keys = keys | {"record.rounds": [1]}
    folder = run(keys, scenario(decoder(), texts(60), lora={"rank": 8})).folder
    result = attack(folder, quiet=True)
    assert (result["words"], "later round" in result["unmodelled"][0]) == ([], True)


def test_an_adapter_that_peft_trained():
    import peft
    import transformers

    name, lines = decoder(), texts(3)
    base = transformers.AutoModelForCausalLM.from_pretrained("lm")
    config = peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(base, config)
    ids = torch.tensor([[WORDS.index(word) for word in line.split()] for line in lines])
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for folder in ("before", "after"):
        optimiser.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimiser.step()
        model.save_pretrained(folder)
    Path("truth.txt").write_text("\n".join(lines))
    Path("u.toml").write_text(
        'before = "before"\nafter = "after"\nsamples = 3\nlength = 8\ntruth = "truth.txt"\n'
        f'model = {{ name = "{name}", task = "language-model" }}\nclient.lr = 0.1\n'
    )
    result = attack("u.toml", quiet=True)
    assert {*result["words"]} == {*ids[:, :-1].flatten().tolist()}


def test_rouge_pairs_the_texts():
    scores = rouge([[7, 8], [1, 2, 4, 3]], [[1, 2, 3, 4], [7, 8, 9]])
    assert scores == pytest.approx({"rouge_1": (1 + 0.8) / 2, "rouge_2": (1 / 3 + 2 / 3) / 2})
