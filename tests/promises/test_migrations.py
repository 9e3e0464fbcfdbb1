"""What both releases stored in another way than today. Never rewrite the files under `formats/`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fedsim


@pytest.fixture(params=["1", "2"], autouse=True)
def stored(request, scratch_folder):
    shutil.copytree(Path(__file__).parent / "formats" / request.param, ".", dirs_exist_ok=True)


def test_a_clients_model_loads():
    rows = load_file("local-only/clients.safetensors")
    loaded = fedsim.load_model("local-only", client=2).state_dict()
    torch.testing.assert_close(loaded, {name: rows[name][2] for name in rows}, rtol=0, atol=0)


def test_models_that_the_server_held_go_on_training_at_their_clients():
    fedsim.resume("local-only", stop_after=3, quiet=True)
    summary = fedsim.resume("local-only", quiet=True).summary
    finished = Path("finished/local-only")
    models = [load_file(Path(folder, "clients.safetensors")) for folder in ("local-only", finished)]
    torch.testing.assert_close(*models)
    expected = json.loads((finished / "summary.json").read_text())
    assert summary["test_loss"] == pytest.approx(expected["test_loss"], rel=1e-5)
