"""What augmentation, and loading images batch by batch, add to a round of `cnn`."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from timing import fedsim_run, header, in_turns, row

KEYS = {"rounds": 7, "model.name": "cnn", "client.batch_size": 50, "server.evaluate_every": 0}
KEYS |= {"partition.clients": 10, "data.name": "folder", "data.test_fraction": 0.01}
KEYS |= {"server.clients_per_round": 10, "runtime.device": "cpu"}
CASES = {
    "In memory": {},
    "In memory, with crop and flip": {"data.augment": ["crop", "flip"]},
    "Decoded from JPEG for each batch": {"data.in_memory": False},
}

with tempfile.TemporaryDirectory() as folder:
    random = np.random.default_rng(0)
    for number in range(6000):
        Path(folder, str(number % 10)).mkdir(exist_ok=True)
        image = Image.fromarray(random.integers(0, 256, (32, 32, 3), np.uint8))
        image.save(f"{folder}/{number % 10}/{number}.jpg")
    header("6,000 images of 32x32", "Seconds a round", "Peak GB")
    keys = KEYS | {"data.path": folder}
    cases = {name: partial(fedsim_run, "fashion-mlp", keys | more) for name, more in CASES.items()}
    for name, runs in in_turns(cases).items():
        row(name, min(run.seconds(without_last=True) for run in runs), runs[0].peak)
