"""Tiny models of transformers, saved as the hub holds them."""

from pathlib import Path

import torch

WORDS = ["[PAD]", "[UNK]", "plot", "film", "actor", "music", "the", "awful", "great"]


def save_tiny(kind, folder="tiny", **options):
    """A "gpt2" language model or a "bert" encoder, with a tokeniser of `WORDS`."""
    import tokenizers
    import transformers

    torch.manual_seed(0)
    if kind == "gpt2":
        sizes = {"n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 16}
        quiet = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        ends = {"bos_token_id": 1, "eos_token_id": 1}
        config = transformers.GPT2Config(vocab_size=len(WORDS), **sizes | quiet | ends | options)
        model, special = transformers.GPT2LMHeadModel(config), {"eos_token": "[UNK]"}
    else:
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        quiet = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), 0.0)
        config = transformers.BertConfig(
            vocab_size=len(WORDS), intermediate_size=8, **sizes | quiet
        )
        model, special = transformers.BertForMaskedLM(config), {"pad_token": "[PAD]"}
    model.save_pretrained(folder)
    words = tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]")
    (
        tokenizer := tokenizers.Tokenizer(words)
    ).pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(
        folder
    )
    return f"hf:{Path(folder).resolve()}"
