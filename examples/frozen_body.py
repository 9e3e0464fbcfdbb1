"""A pretrained Hugging Face encoder, frozen, under a head that the federation trains."""

import csv
import gzip
from itertools import islice
from pathlib import Path

import torch
from torch import nn
from transformers import AutoModel, AutoTokenizer

BODY = "sentence-transformers/all-MiniLM-L6-v2"


def reviews(path, body=BODY, texts=1000, tokens=128):
    """The first texts of train.csv and test.csv (text,label with labels 0 and 1), as token ids."""
    tokenizer = AutoTokenizer.from_pretrained(body)

    def read(split):
        file = next(Path(path).glob(f"{split}.csv*"))
        with (gzip.open if file.suffix == ".gz" else open)(file, "rt", encoding="utf-8") as lines:
            rows = list(islice(csv.DictReader(lines), texts))
        encoded = tokenizer(
            [row["text"] for row in rows], max_length=tokens, padding="max_length", truncation=True
        )
        return torch.tensor(encoded["input_ids"]), torch.tensor([int(r["label"]) for r in rows])

    return read("train"), read("test")


class Classifier(nn.Module):
    def __init__(self, body=BODY, classes=2):
        super().__init__()
        self.body = AutoModel.from_pretrained(body).requires_grad_(False)
        self.head = nn.Linear(self.body.config.hidden_size, classes)

    def train(self, mode=True):
        super().train(mode)
        self.body.eval()  # a frozen body needs no dropout
        return self

    def forward(self, ids):
        real = ids != self.body.config.pad_token_id
        states = self.body(input_ids=ids, attention_mask=real).last_hidden_state
        return self.head((states * real[..., None]).sum(dim=1) / real.sum(dim=1, keepdim=True))
