import json
import runpy
import subprocess
import sys
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from flwr.app import ConfigRecord, Message, RecordDict
from PIL import Image
from support import REPOSITORY, invoke

from fedsim import InputError
from fedsim.data.dataset import load_dataset
from fedsim.data.source import Wanted
from fedsim.data.sources.folder import ImageFolder
from fedsim.data.sources.table import CsvTable
from fedsim.data.sources.text import TextTable
from fedsim.data.spec import DataSpec
from fedsim.deploy.addresses import Address
from fedsim.deploy.device_app import Device
from fedsim.federation.flower.internals import begin_run
from fedsim.runtimes.superlink.apps import App
from fedsim.runtimes.superlink.device_bundle import DeviceBundle


def init(*arguments):
    return invoke("deploy", "init", "demo", "--server=10.0.0.5", "--devices=2", *arguments)


def test_each_bundle_holds_its_own_secret_and_no_other():
    assert init().exit_code == 0
    files = list(Path("deployment").rglob("*.*"))
    tokens = [path.read_bytes().strip() for path in files if path.name == "token.txt"]
    secrets = [p for p in files if any(s in p.read_bytes() for s in (b"PRIVATE KEY", *tokens))]
    assert sorted(str(path.relative_to("deployment")) for path in secrets) == [
        "devices/device-0/token.txt",
        "devices/device-1/token.txt",
        "server/server.key",
    ]
    assert {path.stat().st_mode & 0o777 for path in secrets} == {0o600}
    services = {
        str(path.parent): yaml.safe_load(path.read_text())["services"]
        for path in Path("deployment").rglob("compose.yaml")
    }
    published = {f: s["ports"] for f, own in services.items() for s in own.values() if "ports" in s}
    assert published == {"deployment/server": ["8443:8443"]}
    assert list(services["deployment"]) == ["server", "device-0", "device-1"]
    assert "not an empty folder" in init().stderr


@pytest.mark.parametrize(
    ("options", "server_tests", "training_rows"),
    [([], False, 16), (["--test-data"], True, 20), (["--split"], True, 16)],
)
def test_the_server_is_not_tested_on_rows_that_a_device_trains_on(
    options, server_tests, training_rows
):
    Path("t.csv").write_text("x,y\n" + "".join(f"{n * n / 7},{'ab'[n % 2]}\n" for n in range(20)))
    Path("s.toml").write_text('data = { name = "table", path = "t.csv", target = "y" }')
    command = "deploy", "init", "s.toml", "--server=localhost", "--devices=a"
    private = invoke(*command, "--set=privacy.epsilon=3", "--out=private")
    assert "--no-test-data" in private.stderr
    assert not Path("private").exists()
    said = invoke(*command, *options).stdout
    assert Path("deployment/server/held-out.safetensors").exists() == server_tests
    assert ("holds samples" in said) == server_tests
    Path("deployment/devices/a/data/t.csv").write_text(Path("t.csv").read_text())
    device = Device(DeviceBundle(Path("deployment/devices/a")), None)
    assert device.check_data().startswith(f"{training_rows} training samples")


def test_a_device_notices_new_hours_while_it_rests():
    init()
    bundle = DeviceBundle(Path("deployment/devices/device-0"))
    terms, opens = bundle.folder / "device.toml", datetime.now() + timedelta(hours=2)
    always = terms.read_text()
    terms.write_text(f'hours = "{opens:%H}:00-{opens:%H}:30"\n{always}')
    device = Device(bundle, None)
    assert device.report().resting_until
    terms.write_text(always)
    assert not device.report().resting_until


def test_a_server_can_be_set_up_from_a_specification_alone(run):
    Path("t.csv").write_text("x,y\n" + "".join(f"{k},{k % 2}\n" for k in range(30)))
    folder = run({"data.name": "table", "data.path": "t.csv", "rounds": 0}).folder
    Path("t.csv").unlink()
    assert init("--set=data.name=table", "--set=data.path=t.csv", f"--spec={folder}").exit_code == 0
    stored = json.loads(Path("deployment/server/app/data-spec.json").read_text())
    assert DataSpec(**stored) == DataSpec(**json.loads((folder / "run.json").read_text())["data"])
    assert list(Path("deployment").rglob("*.safetensors")) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--server=http://x y"], "HOST or HOST:PORT"),
        (["--server=0.0.0.0"], "HOST or HOST:PORT"),
        (["--devices=a,../b"], "cannot be a name"),
        (["--devices=a,a"], "given twice"),
        (["--set=strategy.name=centralized"], "only in simulation"),
        (["--set=adversary.kind=noise"], "only in simulation"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(arguments, message):
    result = init(*arguments)
    assert (result.exit_code, list(Path().iterdir())) == (2, [])
    assert message in result.stderr


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("Pi.local", "pi.local:8443"),
        (" https://10.0.0.1:9/ ", "10.0.0.1:9"),
        ("[::1]:7", "[::1]:7"),
    ],
)
def test_addresses_as_people_type_them(typed, meant):
    assert str(Address.parse(typed)) == meant


@pytest.mark.parametrize("name", ["../x.py", "/x.py", "a/../../x.py", "x.pth"])
def test_an_app_cannot_write_outside_its_folder(name):
    with pytest.raises(InputError, match="cannot hold"):
        App({name: b""})


def test_a_version_mismatch_is_named():
    init()
    begin_run(1)
    versions = ConfigRecord({"server": "fedsim 9.9 with Flower 2.0"})
    message = Message(
        RecordDict({"enrolment": ConfigRecord(), "versions": versions}), 2, "query.roster"
    )
    reply = Device(DeviceBundle(Path("deployment/devices/device-0")), None).handle(message)
    assert "with Flower 1.42, and the server fedsim 9.9 with Flower 2.0" in reply.error.reason


def test_a_device_needs_none_of_what_its_image_leaves_out():
    init("--set=strategy.name=isgd")
    left_out = runpy.run_path(REPOSITORY / "docker/requirements.py")["LEFT_OUT"]["device"]
    names = {"scikit-image": "skimage", "scikit-learn": "sklearn", "dp-accounting": "dp_accounting"}
    blocked = ["ray", "torchvision", *(names.get(package, package) for package in left_out)]
    program = f"""
import sys; sys.modules.update(dict.fromkeys({blocked}))
import pathlib, fedsim.cli.app, fedsim.deploy.device as j
print(j.Device(j.DeviceBundle(pathlib.Path("deployment/devices/device-1")), None).check_data())
"""
    assert "training samples" in subprocess.check_output([sys.executable, "-c", program], text=True)


def on_device(source, everyones, own):
    spec = load_dataset(source(path=everyones, test_fraction=0), Wanted()).spec
    data = load_dataset(source(path=own, test_fraction=0), Wanted(spec=spec))
    assert data.spec == spec
    return replace(data.train, inputs=spec.expand(data.train.inputs))


def test_a_devices_table_is_read_to_the_federations_columns_and_classes():
    Path("all.csv").write_text("age,town,ill\n10,Ayr,no\n30,Bath,yes\n20,Cork,no\n")
    Path("own.csv").write_text("Ill;name;Town;Age\nYES;x;cork;40\nyes;y;Derry;\n")
    samples = on_device(CsvTable, "all.csv", "own.csv")
    np.testing.assert_array_equal(samples.inputs, [[40, 0, 0, 1], [np.nan, 0, 0, 0]])
    assert samples.targets.tolist() == [1, 1]
    for text, message in [
        ("age,ill\n1,no", "no column 'town'"),
        ("age,town,ill\n1,Ayr,maybe", "no class 'maybe'"),
    ]:
        Path("own.csv").write_text(text)
        with pytest.raises(InputError, match=message):
            on_device(CsvTable, "all.csv", "own.csv")


def test_a_devices_images_and_texts_take_the_federations_form():
    for name, mode, side in [("all/cat", "RGB", 8), ("all/dog", "RGB", 8), ("own/Dog", "L", 20)]:
        Path(name).mkdir(parents=True)
        Image.new(mode, (side, side), "white").save(f"{name}/1.png")
    images = on_device(ImageFolder, "all", "own")
    assert torch.equal(images.inputs, torch.full((1, 3, 8, 8), 255))
    assert images.targets.tolist() == [1]
    Path("all.csv").write_text("text,label\ndull film,0\ngood film,1\n")
    Path("own.csv").write_text("text,label\ngood new film,1\n")
    texts = on_device(TextTable, "all.csv", "own.csv")
    assert (texts.inputs[0, :3].tolist(), texts.targets.tolist()) == ([3, 1, 0], [1])
