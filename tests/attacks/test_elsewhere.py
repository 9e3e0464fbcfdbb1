"""Updates that fedsim did not train."""

from pathlib import Path

import numpy as np
import pytest
import torch
from fedsim.attacks import attack
from flower_apps import write_app
from safetensors.torch import load_file, save_file
from support import invoke
from torch import nn

from fedsim import InputError

NET = "nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))"
QUICK = {"options": {"iterations": 100}, "quiet": True}
SAVERS = {
    "named.npz": lambda state, path: np.savez(path, **{n: v.numpy() for n, v in state.items()}),
    "numbered.npz": lambda state, path: np.savez(path, *(v.numpy() for v in state.values())),
    "half.safetensors": lambda state, path: save_file(
        {name: values.half().float() for name, values in state.items()}, path
    ),
}


def update(kind="named.npz", client=""):
    torch.manual_seed(0)
    model, inputs = eval(NET), torch.randn(2, 8)
    Path("net.py").write_text(f"from torch import nn\ndef net(): return {NET}")
    SAVERS[kind](model.state_dict(), f"before-{kind}")
    nn.functional.cross_entropy(model(inputs), torch.arange(2)).backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    SAVERS[kind](model.state_dict(), f"after-{kind}")
    save_file({"inputs": inputs, "labels": torch.arange(2)}, "truth.safetensors")
    Path("u.toml").write_text(
        f'before = "before-{kind}"\nafter = "after-{kind}"\ntruth = "truth.safetensors"\n'
        'input_shape = [8]\nclasses = 2\nsamples = 2\nmodel.name = "net.py:net"\n'
        f"[client]\n{client}"
    )
    return "u.toml"


@pytest.mark.parametrize("kind", ["named.npz", "numbered.npz"])
def test_arrays_with_and_without_names(kind):
    result = attack(update(kind, "lr = 0.01"), **QUICK)
    assert result["recovered"] == 2
    assert not any("float16" in caveat for caveat in result["caveats"])


def test_our_defaults_are_not_given_as_the_clients_settings():
    result = attack(update(client="momentum = 0.9"), **QUICK)
    assert result["settings"] == {"samples": 2, "momentum": 0.9}
    assert "told of 2 samples, momentum = 0.9. Nobody gave the other" in result["threat_model"]
    assert "lr" in result["assumed_settings"]


@pytest.mark.parametrize(
    "choice", [{"cohort_sum": True}, {"rounds": "all"}, {"round": 2}, {"client": 0}]
)
def test_one_update_is_not_chosen_summed_or_combined(choice):
    with pytest.raises(InputError, match="describes one update"):
        attack(update(), **choice)


def test_half_precision_is_seen_in_the_values():
    assert "stored as float16" in " ".join(
        attack(update("half.safetensors"), **QUICK)["unmodelled"]
    )


def test_arrays_of_another_model_or_of_objects_are_refused():
    source = update("numbered.npz")
    np.savez("after-numbered.npz", np.zeros(3))
    with pytest.raises(InputError, match="has 1 arrays, and the model 4"):
        attack(source)
    np.savez("after-numbered.npz", np.array([{}], dtype=object))
    with pytest.raises(InputError, match=r"after-numbered\.npz"):
        attack(source)


def test_a_flower_apps_update_is_kept_as_it_was_sent():
    options = "--set=record.clients=[2]", "--set=record.rounds=[2]", "--out=out"
    assert invoke("run", write_app(), *options).exit_code == 0
    (folder,) = Path("out/updates").iterdir()
    before, after = (load_file(folder / f"{name}.safetensors")["0"] for name in ("before", "after"))
    assert (folder.name, before.item(), after.item()) == (
        "round-2-client-2",
        pytest.approx(4 / 3),
        pytest.approx(4 / 3 + 2),
    )
    assert "samples = 3" in (folder / "update.toml").read_text()
    assert "update.toml" in invoke("attack", "out").stderr
    assert "input_shape" in invoke("attack", folder / "update.toml").stderr
