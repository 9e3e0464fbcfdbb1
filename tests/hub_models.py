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


PIECES = ["[UNK]", "[PAD]", "[END]", "[MASK]", "##s", *WORDS[2:], "yes", "no"]
_SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
_ENCODER = _SIZES | {
    "intermediate_size": 8,
    "pad_token_id": 1,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
    "initializer_range": 0.5,
}
_CONFIGS = {
    "Bert": _ENCODER,
    "Roberta": _ENCODER | {"max_position_embeddings": 140},
    "Llama": _SIZES | {"intermediate_size": 8, "eos_token_id": 2, "initializer_range": 0.5},
    "T5": _SIZES
    | {"d_kv": 4, "d_ff": 8, "dropout_rate": 0.0}
    | {"pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1},
}


def tiny_model(architecture, classes=None, **options):
    """Such as "BertForMaskedLM", for the tokens in `PIECES`."""
    import transformers

    torch.manual_seed(0)
    family = next(name for name in _CONFIGS if architecture.startswith(name))
    options = {"vocab_size": len(PIECES)} | _CONFIGS[family] | options
    options |= {"id2label": dict(enumerate(classes))} if classes else {}
    config = getattr(transformers, f"{family}Config")(**options)
    return getattr(transformers, architecture)(config).eval()


def save_checkpoint(model, folder="tiny"):
    """Returns its `model.name`, and its tokeniser. That of a decoder has no padding token."""
    import tokenizers
    import transformers

    pieces = tokenizers.Tokenizer(
        tokenizers.models.WordPiece({piece: n for n, piece in enumerate(PIECES)}, unk_token="[UNK]")
    )
    pieces.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"eos_token": "[END]"}
    if model.config.model_type != "llama":
        special |= {"pad_token": "[PAD]", "mask_token": "[MASK]"}
        pieces.post_processor = tokenizers.processors.TemplateProcessing(
            "$A [END]", "$A [END] $B:1 [END]:1", [("[END]", 2)]
        )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=pieces, **special)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return f"hf:{Path(folder).resolve()}", tokenizer
