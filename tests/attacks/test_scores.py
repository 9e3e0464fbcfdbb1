import csv
from pathlib import Path
from statistics import median

import pytest
import torch
from fedsim.attacks import attack
from fedsim.attacks.assessment import assess
from fedsim.attacks.cases.recorded import RecordedRun
from fedsim.attacks.reporting.findings import findings
from safetensors.torch import load_file

from fedsim.data.samples import Samples

SMALL = {"rounds": 1, "data.train_size": 8, "partition.clients": 2, "client.batch_size": 2}
SMALL |= {"client.lr": 0.01, "record.clients": [0], "record.truth": True}


def test_one_exposed_image_is_not_hidden_by_the_mean(run):
    case = RecordedRun(run(SMALL).folder, {}).case(1, 0)
    inputs = torch.full_like(case.truth.inputs, 0.5)
    inputs[1] = case.truth.inputs[2]
    result = assess(case, Samples(inputs, case.truth.targets), case.truth) | {"labels": "infer"}
    grey = [-10 * (image - 0.5).square().mean().log10().item() for image in case.truth.inputs]
    each = [*grey[:2], 100, grey[3]]
    assert [sample["psnr"] for sample in result["each_sample"]] == pytest.approx(each)
    assert (result["recovered"], result["exact"], result["each_sample"][2]["guess"]) == (1, 1, 1)
    assert (result["best_psnr"], result["median_psnr"]) == pytest.approx((100, median(each)))
    assert result["psnr_capped"] == pytest.approx((sum(each) - 60) / 4)
    assert "recovered 1 of 4 images, 1 of them pixel for pixel" in findings(case, result)[0]


def test_class_means_count_as_no_leak(run):
    case = RecordedRun(run(SMALL).folder, {}).case(1, 0)
    inputs, labels = case.reference.samples.tensors
    assert not (inputs[:, None] == case.truth.inputs).flatten(2).all(dim=2).any()
    means = torch.stack([inputs[labels == label].mean(dim=0) for label in case.truth.targets])
    result = assess(case, Samples(means, case.truth.targets), case.truth) | {"labels": "known"}
    assert result["blind_guess_name"] == "class means"
    assert result["psnr"] == pytest.approx(result["blind_guess"]["psnr"])
    assert result["psnr"] > result["blind_guesses"]["the data's mean"]["psnr"] + 1
    assert result["recovered"] == 0
    assert "did no better" in findings(case, result)[0]


def test_without_unrelated_samples_the_result_says_that_its_baseline_is_weak(run):
    folder = run(SMALL).folder
    (folder / "truth/reference.safetensors").unlink()
    result = attack(folder, method="sme", options={"iterations": 2}, quiet=True)
    assert "the only blind guess is the data's mean" in result["caveats"][0]


@pytest.mark.parametrize(
    ("target", "labels"), [("kind", "infer"), ("price", "known"), ("price", "infer")]
)
def test_table_rows_come_back_in_their_own_units_without_the_table(target, labels, run):
    rows = [
        (20 + n * 7 % 31, 1000.5 * (n * 3 % 11), ("=a", "=b")[n % 2], "xyz"[n % 3], n * 1.5)
        for n in range(40)
    ]
    Path("t.csv").write_text(
        "age,income,sex,kind,price\n" + "".join(",".join(map(str, r)) + "\n" for r in rows)
    )
    keys = {"data": {"name": "table", "path": "t.csv", "target": target, "test_fraction": 0}}
    folder = run(SMALL | keys | {"partition.clients": 40}).folder
    Path("t.csv").unlink()
    result = attack(folder, out="out", labels=labels, options={"iterations": 200}, quiet=True)
    assert result["mse"] < 0.01 * result["blind_guess"]["mse"]
    age, income = load_file("out/reconstruction.safetensors")["inputs"][0, :2].tolist()
    (true,) = (row for row in rows if abs(age - row[0]) < 0.5 and abs(income - row[1]) < 200)
    with Path("out/reconstruction.csv").open() as file:
        (found,) = csv.DictReader(file)
    assert (found["sex"], found["kind"]) == ("'" + true[2], true[3])
    assert (float(found["age"]), float(found["price"])) == pytest.approx(true[::4], abs=0.5)
    assert result["columns"]["sex"]["accuracy"] == 1
    assert result["columns"]["age"]["error"] == pytest.approx(abs(age - true[0]), abs=1e-3)
