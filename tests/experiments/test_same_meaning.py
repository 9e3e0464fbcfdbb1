"""However a file was saved, every command that reads it later gets what the run was trained on.

The answer is the run's module on the values that the test drew, scaled by plain NumPy.
"""

import csv
import io
import json
import random
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from saved_tables import Saving
from support import assert_agree, invoke

import fedsim
from fedsim.deploy.installed_app import InstalledApp
from fedsim.experiments.runs.stored_run import open_run
from fedsim.experiments.scenario.draft import Draft
from fedsim.experiments.scenario.scenario import check_scenario

KEYS = {"rounds": 2, "partition.clients": 2, "partition.kind": "iid", "runtime.backend": "loop"}
WORDS = ["größe", "naïve", "film", "plot", "dull", "fun", "actor's", "slow", "score", "scene"]


def seeds(quick, slow):
    marked = (pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, quick + slow))
    return [*range(quick), *marked]


def script_output(monkeypatch, capsys, folder, *inputs):
    result = invoke("export", folder, "--out=exported")
    assert result.exit_code == 0, result.stderr
    monkeypatch.setattr(sys, "argv", ["predict.py", *map(str, inputs)])
    monkeypatch.setattr(sys, "path", list(sys.path))
    capsys.readouterr()
    runpy.run_path("exported/predict.py", run_name="__main__")
    return [cell for (cell,) in csv.reader(io.StringIO(capsys.readouterr().out))]


def on_a_device(folder, path):
    document = open_run(folder).document
    scenario = check_scenario(Draft.read({key: document[key] for key in ("data", "model")}), {})
    roles = dict.fromkeys(("evaluates", "holds_out", "splits_data", "is_simulated"), False)
    app = InstalledApp("", scenario, open_run(folder).spec, data=path, **roles)
    return app.samples(np.zeros(1, np.int64), 0, torch.float32)[0].samples.in_memory()


@pytest.fixture
def check(run, monkeypatch, capsys):
    def check(data, inputs_for, labels, more_keys=None, order=None):
        """`order` is the place among the training samples of each input that is predicted."""
        keys = KEYS | {"data": data | {"test_fraction": 0}} | (more_keys or {})
        result, path = run(keys), Path(data["path"])
        spec = json.loads((result.folder / "run.json").read_text())["data"]
        inputs = inputs_for(spec)
        with torch.no_grad():
            outputs = result.model.eval()(inputs).double()[order or slice(None)]
        printed = invoke("predict", result.folder, path)
        assert printed.exit_code == 0, printed.stderr
        rows = list(csv.DictReader(io.StringIO(printed.stdout)))
        found = [row["prediction"] for row in rows]
        exported = script_output(monkeypatch, capsys, result.folder, path)
        own = on_a_device(result.folder, path)
        torch.testing.assert_close(own.inputs, inputs, rtol=1e-4, atol=1e-4)
        if spec["classes"]:
            wanted = [spec["classes"][n] for n in outputs.argmax(dim=1)]
            wanted = [f"'{name}" if name[0] in "=-" else name for name in wanted]
            assert found == exported == wanted
            surest = outputs.softmax(dim=1).amax(dim=1).tolist()
            assert [float(row["probability"]) for row in rows] == pytest.approx(surest, abs=1e-4)
            assert [spec["classes"][n] for n in own.targets] == labels
        else:
            wanted = (outputs[:, 0] * np.std(labels) + np.mean(labels)).tolist()
            for cells in (found, exported):
                assert list(map(float, cells)) == pytest.approx(wanted, abs=1e-4 * np.std(labels))
        stopped = run(keys, stop_after=1).folder
        fedsim.resume(stopped, quiet=True)
        assert_agree(stopped, result.folder)

    return check


@pytest.mark.parametrize("seed", seeds(4, 30))
def test_tables(seed, check):
    draw, count = random.Random(seed), 40
    saving = Saving.drawn(draw)
    towns = [draw.choice(["Köln", "Oslo", "Sète, Nord", "None", None]) for _ in range(count)]
    incomes = [draw.randint(200, 9000) for _ in range(count)]
    weights = [None if draw.random() < 0.2 else draw.randint(-999, 999) / 8 for _ in range(count)]
    if draw.random() < 0.5:
        labels = [draw.choice(["=sick", "well", "très bien"]) for _ in range(count)]
    else:
        labels = [income / 8 + draw.randint(0, 99) for income in incomes]
    columns = {"town": towns, "net income": incomes, "weight": weights, "outcome": labels}
    columns["remark"] = [f"visit {n}; seen, once" for n in range(count)]
    data = saving.write("rows", dict(draw.sample(list(columns.items()), len(columns))), draw)

    def inputs_for(spec):
        def scaled(values):
            values = np.array(values, float)
            filled = np.where(np.isnan(values), np.nanmean(values), values)
            return (filled - filled.mean()) / filled.std()

        known = {"net income": scaled(incomes), "weight": scaled(weights)}
        known |= {f"town={town}": [own == town for own in towns] for town in set(towns) - {None}}
        assert sorted(spec["features"]) == sorted(known)
        return torch.tensor(np.array([known[name] for name in spec["features"]]).T).float()

    check({"name": "table", "target": "outcome", "ignore": ["remark"]} | data, inputs_for, labels)


@pytest.mark.parametrize("seed", seeds(2, 16))
def test_texts(seed, check):
    draw, count, length = random.Random(seed), 30, 6
    saving, are_characters = Saving.drawn(draw), seed % 3 == 1
    words = [draw.choices(WORDS, k=draw.randint(1, 8)) for _ in range(count)]
    texts = [draw.choice([" ", ", ", "; ", ' "', " | ", "\n"]).join(own) for own in words]
    names = ["?", "-", "e", " "] if are_characters else ["good", "-bad"]
    labels = [n / 4 if seed % 3 == 2 else draw.choice(names) for n in range(count)]
    columns = {"review": texts, "verdict": labels}
    columns["longer"] = [" ".join(draw.choices(WORDS, k=12)) for _ in range(count)]
    data = saving.write("texts", dict(draw.sample(list(columns.items()), len(columns))), draw)
    data |= {"name": "text", "text": "review", "target": "verdict", "length": length}
    data |= {"tokens": "characters"} if are_characters else {"stop_words": "none"}

    def inputs_for(spec):
        tokens = texts if are_characters else [[word.casefold() for word in own] for own in words]
        rows = ([spec["vocabulary"].index(token) for token in own] for own in tokens)
        return torch.tensor([(row + [0] * length)[:length] for row in rows])

    check(data, inputs_for, labels, {"model.dimension": 4})


@pytest.mark.parametrize("seed", seeds(1, 7))
def test_images(seed, check):
    draw, names = np.random.default_rng(seed), ["cat", "dog"]
    channels, is_deep = (1, seed % 4 == 1) if seed % 2 else (3, False)
    pixels = draw.integers(256, size=(8, 6, 9, channels)).astype(np.uint16 if is_deep else np.uint8)
    for number, image in enumerate(map(Image.fromarray, pixels.squeeze())):
        suffix = draw.choice([".png", ".PNG", ".tif"] + [".bmp", ".webp"] * (channels == 3))
        path, options = Path("photos", names[number % 2], f"{number}{suffix}"), {"lossless": True}
        path.parent.mkdir(parents=True, exist_ok=True)
        if suffix == ".png":  # as a camera that was held sideways saves it
            image, options["exif"] = image.transpose(Image.Transpose.ROTATE_90), Image.Exif()
            options["exif"][0x0112] = 6
        image.save(path, **options)
    Path("photos/cat/.DS_Store").write_bytes(b"\0")

    def inputs_for(_):
        axes = (0, 1, 2)
        scaled = (pixels - pixels.mean(axis=axes)) / pixels.std(axis=axes)
        return torch.tensor(scaled).permute(0, 3, 1, 2).float()

    by_folder = [*range(0, 8, 2), *range(1, 8, 2)]
    check({"name": "folder", "path": "photos"}, inputs_for, names * 4, order=by_folder)
