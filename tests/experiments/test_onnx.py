"""`fedsim export --onnx`, against the run's module in plain PyTorch."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hub_models import save_checkpoint, tiny_model
from support import invoke, write_reviews

from fedsim.experiments.serving.onnx_model import import_runtime

SEVERAL = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 3), nn.Linear(5, 2)

    def forward(self, codes, vitals):
        return self.head(torch.cat([self.embed(codes).mean(dim=1), vitals], dim=1))

def data(by_name):
    inputs = [(torch.randint(9, (4,)), torch.randn(2)) for _ in range(20)]
    if by_name:
        return [{"vitals": v, "codes": c, "label": int(v[0] > 0)} for c, v in inputs]
    return [(pair, int(pair[1][0] > 0)) for pair in inputs]
"""


def session_of(folder):
    result = invoke("export", folder, "--onnx", "--out=out")
    assert result.exit_code == 0, result.stderr
    return import_runtime().InferenceSession("out/model.onnx")


def column(name, *arguments):
    result = invoke("predict", *arguments)
    assert result.exit_code == 0, result.stderr
    return [row[name] for row in csv.DictReader(result.stdout.splitlines())]


@pytest.mark.parametrize("by_name", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_model_with_several_inputs(by_name, run):
    Path("own.py").write_text(SEVERAL)
    data = {"name": "own.py:data", "by_name": by_name}
    result = run({"rounds": 1, "data": data, "model.name": "own.py:Net", "partition.clients": 2})
    codes, vitals = torch.randint(9, (5, 7)), torch.randn(5, 2)
    wanted = result.model(codes, vitals).softmax(dim=1).detach().numpy()
    names = ("codes", "vitals") if by_name else ("inputs_0", "inputs_1")
    feed = dict(zip(names, (codes.numpy(), vitals.numpy()), strict=True))
    labels, probabilities = session_of(result.folder).run(["prediction", "probabilities"], feed)
    np.testing.assert_allclose(probabilities, wanted, atol=1e-6)
    np.savez("new.npz", **feed)
    predicted = list(map(int, column("prediction", result.folder, "new.npz")))
    assert predicted == labels.tolist() == wanted.argmax(axis=1).tolist()
    np.savez("new.npz", codes=codes)
    assert "Give a .npz file with" in invoke("predict", result.folder, "new.npz").stderr
    assert b"own.py" not in Path("out/model.onnx").read_bytes()


@pytest.mark.slow
def test_a_tables_model_fills_scales_and_carries_its_caution(run):
    rows = (f"{n / 2},{'ab'[n % 2]},{1000.5 + 10 * n + 50 * (n % 2)}\n" for n in range(60))
    Path("t.csv").write_text("x,kind,y\n" + "".join(rows))
    data = {"name": "table", "path": "t.csv", "test_fraction": 0}
    folder = run({"rounds": 60, "data": data, "model.name": "linear", "client.lr": 0.2}).folder
    summary = folder / "summary.json"
    summary.write_text(summary.read_text().replace('"completed"', '"diverged"'))
    session = session_of(folder)
    (found,) = session.run(None, {"inputs": np.array([[4, 1, 0], [np.nan, 0, 1]])})
    assert found[:, 0] == pytest.approx([1080.5, 1050.5 + 20 * 14.75], abs=0.5)
    assert "diverged" in session.get_modelmeta().custom_metadata_map["CAUTION.txt"]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["BertModel", "LlamaModel"])
def test_a_pretrained_model_takes_texts_of_any_length_with_their_mask(architecture, run):
    import transformers

    write_reviews(Path("reviews.csv"), 20)
    model = {"name": save_checkpoint(tiny_model(architecture))[0], "lora": {"rank": 2}}
    data = {"name": "text", "path": "reviews.csv", "length": 16}
    result = run({"rounds": 1, "data": data, "model": model, "partition.clients": 2})
    session, texts = session_of(result.folder), ["great", "the awful plot " * 4, "music film"]
    tokenizer = transformers.AutoTokenizer.from_pretrained("out/tokenizer")
    with torch.no_grad():
        each = [result.model(tokenizer(t, return_tensors="pt").input_ids).logits for t in texts]
    wanted = torch.cat(each).softmax(dim=1).numpy()
    batch = tokenizer(texts, padding=True, return_tensors="np")
    feed = {name: batch[name] for name in ("input_ids", "attention_mask")}
    np.testing.assert_allclose(session.run(["probabilities"], feed)[0], wanted, atol=1e-5)
    Path("new.txt").write_text("\n".join(texts))
    surest = list(map(float, column("probability", result.folder, "new.txt")))
    assert surest == pytest.approx(wanted.max(axis=1), abs=1e-5)
    classes = json.loads(Path("out/preprocessing.json").read_text())["classes"]
    printed = subprocess.check_output([sys.executable, "out/predict.py", "new.txt"], text=True)
    assert printed.split() == [classes[n] for n in wanted.argmax(axis=1)]
