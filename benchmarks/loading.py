"""What augmentation, and loading images batch by batch, add to a round of `cnn`."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from timing import fedsim_run, header, row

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
    for name, more in CASES.items():
        runs = [fedsim_run("fashion-mlp", KEYS | more | {"data.path": folder}) for _ in range(2)]
        row(name, min(run.seconds(without_last=True) for run in runs), runs[0].peak)
