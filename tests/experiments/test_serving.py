import csv
import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import invoke, write_reviews

ROWS = [
    (20 + n * 7 % 50, "fm"[n % 2], -1 if n * 7 % 50 < 25 else 1, 100.5 + 3 * (n * 7 % 50))
    for n in range(90)
]
WITHOUT_FEDSIM = """
import runpy, sys
sys.modules["fedsim"] = None
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def predicted(folder, source):
    result = invoke("predict", folder, source)
    assert result.exit_code == 0, result.stderr
    return list(csv.DictReader(io.StringIO(result.stdout)))


def exported(folder, *inputs):
    result = invoke("export", folder, "--out=out")
    assert result.exit_code == 0, result.stderr
    command = [sys.executable, "-c", WITHOUT_FEDSIM, "out/predict.py", *inputs]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


def table_run(run, target, other):
    Path("t.csv").write_text(
        "age,sex,kind,price\n" + "".join(",".join(map(str, r)) + "\n" for r in ROWS)
    )
    data = {"name": "table", "path": "t.csv", "target": target, "ignore": [other]}
    keys = {"rounds": 30, "data": data, "partition.clients": 2, "server.evaluate_every": 0}
    return run(keys | {"model.name": "linear", "client.lr": 0.1}).folder


def test_new_rows_get_the_tables_own_labels_however_they_were_saved(run):
    folder = table_run(run, "kind", "price")
    Path("new.csv").write_bytes("Note;SEX;Age\r\nä;F;21,5\r\n\r\nb;m;68\r\n".encode("cp1252"))
    rows = predicted(folder, "new.csv")
    assert [(row["line"], row["prediction"]) for row in rows] == [("2", "-1"), ("4", "1")]
    assert all(0.9 < float(row["probability"]) <= 1 for row in rows)
    assert invoke("predict", folder, "new.csv", "--out=p.csv").exit_code == 0
    assert "Nothing is overwritten" in invoke("predict", folder, "new.csv", "--out=p.csv").stderr
    Path("sites/north").mkdir(parents=True)
    Path("sites/north/test.csv").write_text("age,sex\n68,m\n")
    assert [*predicted(folder, "sites")[0].values()][:3] == ["north/test.csv", "2", "1"]
    Path("bad.csv").write_text("sex,years\nf,3\n")
    assert "has no column 'age'" in invoke("predict", folder, "bad.csv").stderr


@pytest.mark.slow
def test_a_regression_comes_in_its_units_also_from_the_export(run):
    folder, mean = table_run(run, "price", "kind"), np.mean([row[3] for row in ROWS])
    Path("new.csv").write_text("sex,age\nf,30\nm,60\nm,\n")
    values = [float(row["prediction"]) for row in predicted(folder, "new.csv")]
    assert values[:2] == pytest.approx([130.5, 220.5], abs=0.1)
    assert (
        "line 4: empty cells take the training mean" in invoke("predict", folder, "new.csv").stderr
    )
    assert values[2] == pytest.approx(mean, abs=5)
    assert list(map(float, exported(folder, "new.csv"))) == pytest.approx(values)


def test_the_runs_notation_decides_only_what_a_new_file_leaves_open(run):
    name = "доход"
    rows = "".join(f"{n}.500\t{n},5\n" for n in range(1, 40))
    Path("t.csv").write_bytes(f"{name}\ty\n{rows}".encode("cp1251"))
    data = {"name": "table", "path": "t.csv", "encoding": "cp1251"}
    folder = run({"rounds": 30, "data": data, "model.name": "linear", "client.lr": 0.2}).folder

    def value(cell, encoding, *options):
        Path("new.csv").write_bytes(f"{name}\tnote\n{cell}\tnew\n".encode(encoding))
        result = invoke("predict", folder, "new.csv", *options)
        return float(result.stdout.split(",")[-1])

    for encoding in ("cp1251", "utf-8", "utf-16"):
        assert value("8.500", encoding) == pytest.approx(8.5, abs=0.05)
    assert value("8500.0", "utf-8") == value("8,500", "koi8-r", "--decimal=.", "--encoding=koi8-r")


def test_every_text_of_the_runs_column_gets_a_row(run):
    write_reviews(Path("t.csv"), 20)
    folder = run({"rounds": 0, "data": {"name": "text", "path": "t.csv", "length": 4}}).folder
    for content in ["text\ngreat; awful\nplot; film\n", "text,note\n#great,\nawful,far longer\n"]:
        Path("new.csv").write_text(content)
        assert [row["line"] for row in predicted(folder, "new.csv")] == ["2", "3"]
    Path("new.csv").write_text("review,note\ngreat,far longer\n")
    assert "with --column" in invoke("predict", folder, "new.csv").stderr
    assert invoke("predict", folder, "new.csv", "--column=review").exit_code == 0


@pytest.mark.slow
def test_images_are_fitted_and_scaled_as_in_training(run):
    random = np.random.default_rng(0)
    for name, channel in (("red", 0), ("=blue", 2)):
        Path("photos", name).mkdir(parents=True)
        for number in range(12):
            pixels = random.integers(90, size=(12, 12, 3), dtype=np.uint8)
            pixels[..., channel] += 160
            Image.fromarray(pixels).save(f"photos/{name}/{number}.png")
    keys = {"rounds": 5, "data": {"name": "folder", "path": "photos"}, "partition.clients": 2}
    folder = run(keys | {"model.name": "resnet", "model.depth": 8, "client.epochs": 4}).folder
    Path("new").mkdir()
    Image.new("RGB", (40, 30), (200, 40, 40)).save("new/a.jpg")
    Image.new("RGBA", (9, 9), (40, 40, 200, 255)).save("new/b.png")
    found = [(row["file"], row["prediction"]) for row in predicted(folder, "new")]
    assert found == [("a.jpg", "red"), ("b.png", "'=blue")]
    assert exported(folder, "new/a.jpg", "new/b.png") == ["red", "'=blue"]


def test_digits_are_read_from_pictures_and_arrays_alike(run):
    from sklearn.datasets import load_digits

    digits, folder = load_digits(), run({"rounds": 10, "partition.kind": "iid"}).folder
    Path("new").mkdir()
    for number in range(10):
        Image.fromarray((digits.images[number] * 255 / 16).round().astype(np.uint8)).save(
            f"new/{number}.png"
        )
    labels = [row["prediction"] for row in predicted(folder, "new")]
    assert np.mean(np.array(labels, int) == digits.target[:10]) >= 0.8
    np.save("wrong.npy", digits.images)
    assert "in the shape ['n', 1, 8, 8]" in invoke("predict", folder, "wrong.npy").stderr


@pytest.mark.slow
def test_texts_get_the_labels_that_the_module_gives_them(run):
    write_reviews(Path("reviews.csv"), 60)
    data = {"name": "text", "path": "reviews.csv", "length": 8, "test_fraction": 0}
    result = run({"rounds": 8, "data": data, "partition.clients": 2, "client.optimizer": "adam"})
    with Path("reviews.csv").open() as file:
        texts, labels = zip(*list(csv.reader(file))[1:], strict=True)
    Path("new.txt").write_text("\n".join(texts))
    found = [row["prediction"] for row in predicted(result.folder, "reviews.csv")]
    assert np.mean(np.array(found) == labels) == pytest.approx(result.summary["train_accuracy"])
    assert exported(result.folder, "new.txt") == found


def test_a_module_that_branches_on_its_data_predicts_but_is_not_exported(run):
    Path("net.py").write_text(
        "from torch import nn\nclass Net(nn.Linear):\n"
        "    def __init__(self): super().__init__(3, 2)\n"
        "    def forward(self, x): return super().forward(x if x.sum() > 0 else -x)\n"
    )
    result = run(
        {"rounds": 1, "model.name": "net.py:Net"}, data=(torch.rand(40, 3), torch.arange(40) % 2)
    )
    np.save("new.npy", inputs := torch.rand(5, 3))
    wanted = result.model(inputs).argmax(dim=1).tolist()
    assert [int(row["prediction"]) for row in predicted(result.folder, "new.npy")] == wanted
    assert "torch.export cannot capture" in invoke("export", result.folder, "--out=out").stderr
    assert not Path("out").exists()


def test_an_export_says_that_its_run_diverged_and_that_its_noise_was_seeded(run):
    keys = {"rounds": 1, "privacy.noise_multiplier": 0.1, "privacy.noise_seed": 0}
    summary = run(keys, out="run").folder / "summary.json"
    summary.write_text(summary.read_text().replace('"completed"', '"diverged"'))
    printed = invoke("export", "run").stderr
    torch.export.load("exported/model.pt2", extra_files=(inside := {"CAUTION.txt": ""}))
    written = [Path("exported", name).read_text() for name in ("CAUTION.txt", "preprocessing.json")]
    for text in (printed, inside["CAUTION.txt"], *written):
        assert "The run diverged" in text
        assert "not private" in text


def test_an_export_holds_no_key_and_does_not_call_secret_noise_seeded(run):
    folder = run({"rounds": 2, "privacy.noise_multiplier": 0.1}, stop_after=1).folder
    assert "not private" not in invoke("export", folder).stderr
    key = (folder / "noise.key").read_bytes().strip()
    assert not any(key in file.read_bytes() for file in Path("exported").iterdir())
