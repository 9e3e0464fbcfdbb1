"""Real devices whose data is loaded batch by batch."""

import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from deployments import free_port
from hub_models import save_tiny
from PIL import Image
from support import COMMAND, assert_agree, invoke, write_reviews

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("processes"),
    pytest.mark.skipif(
        not shutil.which("nginx", path="/usr/sbin:/usr/bin"), reason="install nginx"
    ),
]

COMMON = "rounds = 2\npartition.clients = 1\nclient = { batch_size = 4, lr = 0.01 }\n"


def images():
    for number, image in enumerate(np.random.default_rng(0).integers(0, 256, (24, 9, 9), np.uint8)):
        for split in ("train", "test"):
            Path(f"own/{split}/{number % 3}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(f"own/{split}/{number % 3}/{number}.png")
    return 'data = { name = "folder", path = "own", in_memory = false, augment = ["crop"] }'


def texts():
    Path("own").mkdir()
    write_reviews(Path("own/train.csv"), 20)
    model = f'model = {{ name = "{save_tiny("gpt2")}", lora = {{ rank = 2 }} }}'
    return f'data = {{ name = "text", path = "own", length = 8, test_fraction = 0.25 }}\n{model}'


@pytest.mark.parametrize("sections", [images, texts])
def test_a_device_gives_the_simulations_model(sections, run):
    Path("study.toml").write_text(COMMON + sections())
    made = invoke("deploy", "init", "study.toml", f"--server=localhost:{free_port()}", "--out=out")
    assert made.exit_code == 0, made.stderr
    shutil.copytree("own", "out/devices/device-0/data", dirs_exist_ok=True)
    with ExitStack() as stack:
        for command in (["serve", "out/server"], ["join", "out/devices/device-0"]):
            process = stack.enter_context(subprocess.Popen([*COMMAND, "deploy", *command]))
            stack.callback(process.terminate)
        result = invoke("deploy", "submit", "out/server", "--name=first")
    assert result.exit_code == 0, result.stderr
    assert_agree("out/server/runs/first", run(scenario="study.toml").folder)
