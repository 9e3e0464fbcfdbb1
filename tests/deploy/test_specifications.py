import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from support import invoke

from fedsim.core.notices import notices_for_the_server
from fedsim.data.spec import DataSpec
from fedsim.deploy.device_app import Device
from fedsim.runtimes.superlink.device_bundle import DeviceBundle

STUDY = 'data = { name = "table", path = "all.csv", target = "%s", test_fraction = 0 }'
NORTH = "age,city,ill,cost,flat\n30,Oslo,no,1.5,7\n,Oslo,no,2.5,7\n50,Bergen,no,9.25,7\n"
SOUTH = "Flat;Cost;Ill;City;Age\n7;4,5;yes;rome;61\n7;3,5;No;OSLO;45\n"
SOUTH += "7;8,5;yes;;33\n7;1,5;yes;rome;20\n"
POOLED = NORTH + "61,rome,yes,4.5,7\n45,Oslo,no,3.5,7\n33,,yes,8.5,7\n20,rome,yes,1.5,7\n"


def initialised(*specs):
    where = "--server=localhost", "--devices=north,south", *(f"--spec={spec}" for spec in specs)
    result = invoke("deploy", "init", "study.toml", *where)
    path = Path("deployment/server/app/data-spec.json")
    return DataSpec.model_validate_json(path.read_text()) if path.exists() else result.stderr


def summarised(min_rows=1, **sites):
    for name, text in sites.items():
        Path(f"{name}.csv").write_text(text)
        arguments = "study.toml", f"--set=data.path={name}.csv", f"--out={name}.json"
        assert invoke("deploy", "summarise", *arguments, f"--min-rows={min_rows}").exit_code == 0
    return initialised(*(f"{name}.json" for name in sites))


@pytest.mark.parametrize("target", ["ill", "cost"])
def test_the_sites_summaries_give_the_specification_of_their_pooled_rows(target, run):
    Path("study.toml").write_text(STUDY % target)
    spec = summarised(north=NORTH, south=SOUTH)
    Path("all.csv").write_text(POOLED)
    folder = run({"rounds": 0, "partition.clients": 1}, "study.toml").folder
    pooled = DataSpec(**json.loads((folder / "run.json").read_text())["data"])
    assert spec.categories["city"] == ("Bergen", "Oslo", "rome")
    assert (spec.features, spec.classes) == (pooled.features, pooled.classes)
    for part in (lambda s: s.fill, lambda s: s.input_scaling.mean + s.input_scaling.std):
        assert part(spec) == pytest.approx(part(pooled))
    torch.testing.assert_close(spec.target_scaling.affine(2), pooled.target_scaling.affine(2))


def test_sites_that_disagree_are_named():
    Path("study.toml").write_text(STUDY % "ill")
    assert "north.json has the columns" in summarised(
        north=NORTH, south=SOUTH.replace("Age", "Years")
    )


def test_a_summary_has_no_word_of_a_single_text():
    Path("study.toml").write_text('data = { name = "text", path = "all.csv", test_fraction = 0 }')
    spec = summarised(
        2,
        a="text,label\nfine film Zoe,1\nfine play,1\n",
        b="text,label\npoor film,0\npoor film,0\n",
    )
    assert (spec.vocabulary, spec.classes) == (("", "film", "fine", "poor"), ("0", "1"))
    assert "zoe" not in Path("a.json").read_text()


def test_what_few_rows_have_stays_at_the_site():
    Path("study.toml").write_text(STUDY % "ill")
    common = "age,ward,dose,name,ill\n" + "".join(
        f"{30 + n},{'AB'[n % 2]},,patient-{n},{['no', 'yes'][n // 5]}\n" for n in range(10)
    )
    Path("a.csv").write_text(common + "41,HIV clinic,7.125,patient-x,kuru\n")
    said = invoke("deploy", "summarise", "study.toml", "--set=data.path=a.csv", "--out=a.json")
    assert "rare class 'kuru'" in said.stderr
    for secret in ("HIV", "7.125", "patient", "kuru"):
        assert secret not in Path("a.json").read_text()
    spec = initialised("a.json")
    assert (spec.features, spec.classes) == (("age", "dose", "ward=A", "ward=B"), ("no", "yes"))
    Path("deployment/devices/south/data/all.csv").write_text(common)
    device = Device(DeviceBundle(Path("deployment/devices/south")), None)
    assert device.check_data().startswith("10 training samples")


def test_images_are_summarised_by_channel():
    from PIL import Image

    Path("study.toml").write_text('data = { name = "folder", path = "photos", test_fraction = 0 }')
    pixels = np.random.default_rng(0).integers(256, size=(5, 8, 8, 3), dtype=np.uint8)
    for site, own in (("cat", pixels[:2]), ("dog", pixels[2:] // 2)):
        Path(site, site).mkdir(parents=True)
        for number, image in enumerate(own):
            Image.fromarray(image).save(f"{site}/{site}/{number}.png")
        invoke(
            "deploy",
            "summarise",
            "study.toml",
            f"--set=data.path={site}",
            f"--out={site}.json",
            "--min-rows=2",
        )
    spec, both = initialised("cat.json", "dog.json"), np.r_[pixels[:2], pixels[2:] // 2] / 255
    assert spec.classes == ("cat", "dog")
    assert spec.input_scaling.std == pytest.approx(both.std(axis=(0, 1, 2)))


def test_a_device_reads_its_rows_to_a_written_specification():
    Path("study.toml").write_text(STUDY % "ill")
    Path("spec.toml").write_text('[columns]\nage = { mean = 40, std = 0 }\nill = ["yes", "no"]')
    assert "'age' takes a list of categories" in initialised("spec.toml")
    Path("spec.toml").write_text(
        '[columns]\ncity = ["Oslo"]\nage = { mean = 40, std = 10 }\nill = ["yes", "no"]'
    )
    spec = initialised("spec.toml")
    assert (spec.features, spec.classes, spec.fill) == (
        ("age", "city=Oslo"),
        ("no", "yes"),
        (40, 0),
    )
    Path("deployment/devices/south/data/all.csv").write_text(SOUTH)
    with notices_for_the_server() as notices:
        device = Device(DeviceBundle(Path("deployment/devices/south")), None)
        assert device.check_data().startswith("4 training samples")
    assert notices == ["unknown categories in its column 'City' count as empty"]


def test_a_systemd_unit_names_the_bundle_whatever_its_path():
    assert (
        invoke(
            "deploy", "init", "demo", "--server=localhost", "--devices=2", "--out=a %n $b"
        ).exit_code
        == 0
    )
    unit = invoke("deploy", "service", "a %n $b/devices/device-0").stdout
    assert '"join" "' + str(Path.cwd()) + '/a %%n $$b/devices/device-0"\n' in unit
    assert "RestartPreventExitStatus=3\n" in unit
    assert f"User={os.getuid() or 'fedsim'}\n" in unit
    if shutil.which("systemd-analyze"):
        Path("fedsim.service").write_text(unit)
        checked = subprocess.run(
            ["systemd-analyze", "verify", "./fedsim.service"], capture_output=True
        )
        assert (checked.returncode, b"fedsim" in checked.stderr) == (0, False)


def test_the_help_has_no_stray_escape():
    assert "\\[" not in invoke("deploy", "init", "--help").stdout
