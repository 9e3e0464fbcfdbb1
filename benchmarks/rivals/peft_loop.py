"""The scenario lora-imdb as a plain peft loop: `python peft_loop.py IMDB_FOLDER ROUNDS`."""

import csv
import gzip
import random
import sys
from itertools import islice
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"
CLIENTS, COHORT, TEXTS, STEPS, BATCH, LENGTH = 100, 20, 4000, 2, 2, 64

file = next(Path(sys.argv[1]).glob("train.csv*"))
with (gzip.open if file.suffix == ".gz" else open)(file, "rt", encoding="utf-8") as lines:
    texts = [row["text"] for row in islice(csv.DictReader(lines), TEXTS)]
tokenizer = AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
encoded = tokenizer(texts, truncation=True, max_length=LENGTH, padding=True, return_tensors="pt")
model = AutoModelForCausalLM.from_pretrained(NAME, use_cache=False)
model = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, fan_in_fan_out=True)).train()
weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
shared = [weight.detach().clone() for weight in weights]

for round in range(1, int(sys.argv[2]) + 1):
    total = [torch.zeros_like(weight) for weight in weights]
    for client in random.sample(range(CLIENTS), COHORT):
        for weight, value in zip(weights, shared, strict=True):
            weight.data.copy_(value)
        optimizer = torch.optim.AdamW(weights, 0.005)
        own = random.sample(range(client, TEXTS, CLIENTS), STEPS * BATCH)
        for rows in torch.tensor(own).split(BATCH):
            ids, mask = encoded["input_ids"][rows], encoded["attention_mask"][rows]
            optimizer.zero_grad()
            model(ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100)).loss.backward()
            optimizer.step()
        for part, weight in zip(total, weights, strict=True):
            part += weight.detach() / COHORT
    shared = total
    print(f"round {round}", file=sys.stderr, flush=True)
