"""`model.freeze` and `model.lora` on a user's own module."""

import copy
import json
from pathlib import Path

import pytest
import torch
from plain_loops import TWINS, assert_same_weights, descended, twice
from safetensors.torch import load_file
from support import assert_identical, blobs
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import fedsim

INPUTS, LABELS = blobs(12)
OWN = """
from torch import nn

def network(frozen=False):
    body = nn.Linear(64, 16).requires_grad_(not frozen)
    return nn.Sequential(nn.Flatten(), body, nn.ReLU(), nn.Linear(16, 10))
"""


@pytest.mark.parametrize("patterns", [["0.*", "1"], ["*", "!3"], ["[01].weight", "[01].bias"]])
def test_what_is_frozen_keeps_its_weights_and_its_statistics(patterns, run):
    model = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3)).double()
    result = run(
        TWINS | {"model.freeze": patterns}, model=model, data=twice(TensorDataset(INPUTS, LABELS))
    )
    assert all(parameter.requires_grad for parameter in model.parameters())
    start = copy.deepcopy(model)
    start[:2].requires_grad_(False).eval()
    wanted = descended(start, lambda m: functional.cross_entropy(m(INPUTS.double()), LABELS))
    assert_same_weights(result.model, wanted)


@pytest.mark.parametrize(
    ("more", "stored"),
    [
        ({"model.freeze": ["1"]}, 2),
        ({"model.frozen": True, "model.save_frozen": False}, 2),
        ({"model.freeze": ["1"], "model.save_frozen": True}, 4),
        ({"model.frozen": True}, 4),
        ({"model.name": "mlp", "model.freeze": ["1"]}, 4),
    ],
)
def test_frozen_weights_are_left_with_a_source_that_can_bring_them_back(more, stored, run):
    from fedsim.attacks import attack

    Path("own.py").write_text(OWN)
    keys = {"seed": 3, "rounds": 2, "model.name": "own.py:network", "record.clients": [0]} | more
    stopped, unbroken = run(keys, stop_after=1), run(keys)
    assert_identical(fedsim.resume(stopped.folder, quiet=True).folder, unbroken.folder)
    assert len(load_file(unbroken.folder / "model.safetensors")) == stored
    assert ("frozen" in json.loads((unbroken.folder / "run.json").read_text())) == (stored == 2)
    assert_same_weights(fedsim.load_model(unbroken.folder), unbroken.model, 0)
    assert (
        attack(unbroken.folder, method="dlg", options={"iterations": 1}, quiet=True)["round"] == 1
    )


@pytest.mark.xdist_group("transformers")
def test_lora_adapts_any_module_and_its_adapter_loads_with_peft(run):
    from peft import PeftModel

    model = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)).double()
    keys = TWINS | {"model.lora": {"rank": 2, "alpha": 6}}
    live = {"model": model, "data": twice(TensorDataset(INPUTS, LABELS))}
    start, result = run(keys | {"rounds": 0}, **live).model, run(keys, **live)
    wanted = descended(start, lambda m: functional.cross_entropy(m(INPUTS.double()), LABELS))
    loaded = PeftModel.from_pretrained(copy.deepcopy(model), result.folder / "adapter")
    assert_same_weights(loaded, wanted)
    layer = loaded.base_model.model[0]
    merged = model[0].weight + 6 / 2 * layer.lora_B.default.weight @ layer.lora_A.default.weight
    torch.testing.assert_close(loaded.merge_and_unload()[0].weight, merged)


@pytest.mark.parametrize(
    ("patterns", "message"),
    [(["body"], "matches no parameter.* 1.weight"), (["*"], "Unfreeze some")],
)
def test_a_wrong_pattern_is_named(patterns, message, run):
    with pytest.raises(fedsim.InputError, match=message):
        run({"model.freeze": patterns})


@pytest.mark.xdist_group("transformers")
def test_adapters_count_in_the_evaluation_of_pytorchs_encoder(run):
    encoder = nn.TransformerEncoderLayer(4, 2, 4, 0, batch_first=True)
    head = nn.Sequential(nn.Flatten(), nn.Linear(8, 3))  # whose names end as others' do
    model = nn.Sequential(nn.Linear(4, 4), encoder, head)
    inputs = torch.randn(12, 2, 4)
    result = run(TWINS | {"model.lora": {}}, model=model, data=twice(TensorDataset(inputs, LABELS)))
    loss = functional.cross_entropy(result.model.train()(inputs), LABELS)
    assert result.summary["test_loss"] == pytest.approx(loss.item(), rel=1e-5)
