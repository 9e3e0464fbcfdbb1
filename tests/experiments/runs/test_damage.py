"""Stored tensors that are no longer as they were written."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import assert_identical

import fedsim
from fedsim.core.notices import collected_notices
from fedsim.core.storage.tensor_files import DamagedFileError, load_tensors, save_tensors, verify
from fedsim.experiments.run_folder import RunFolder

KEYS = {"rounds": 5, "data.name": "moons", "data.samples": 40, "partition.clients": 4}
KEYS |= {"model.hidden": [3], "strategy.name": "scaffold", "runtime.checkpoint_seconds": 0}


def flip(path, place=-1, bit=0):
    content = bytearray(path.read_bytes())
    content[place] ^= 1 << bit
    path.write_bytes(content)


def resumed(folder, **arguments):
    with collected_notices() as notices:
        fedsim.resume(folder, quiet=True, **arguments)
    return " ".join(notices)


@pytest.mark.parametrize("tensors", [{}, {"é": torch.arange(3), "b": torch.ones(2, 0)}])
def test_any_reader_opens_the_file_and_any_flipped_bit_is_found(tensors):
    path, bits = Path("t.safetensors"), random.Random(0)
    save_tensors(path, tensors)
    torch.testing.assert_close(load_file(path), tensors)
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole)
        flip(path, place, bits.randrange(8))
        with pytest.raises(DamagedFileError):
            verify(path, needs_checksum=True)


DAMAGE = {
    "flipped": flip,
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "deleted": Path.unlink,
    "swapped": lambda path: shutil.copy("stopped/states/segment-2.safetensors", path),
    "rewritten": lambda path: save_file({n: 2 * t for n, t in load_file(path).items()}, path),
}


def test_damage_falls_back_to_the_checkpoint_before_and_ends_with_the_same_bits(run):
    unbroken, stopped = run(KEYS).folder, run(KEYS, stop_after=3, out="stopped").folder
    for name in ("checkpoint.safetensors", "states/segment-3.safetensors"):
        for kind, damage in DAMAGE.items():
            folder = shutil.copytree(stopped, Path(f"{kind}-{Path(name).stem}"))
            damage(folder / name)
            said = resumed(folder)
            assert (name in said, "checkpoint of round 2" in said) == (True, True), kind
            assert_identical(folder, unbroken)
    assert [path.name for path in folder.glob("checkpoint*")] == ["checkpoint.safetensors"]
    assert len(list(folder.glob("states/*"))) == 1


def test_a_damaged_checkpoint_never_becomes_the_one_to_fall_back_on(run):
    keys = KEYS | {"server.clients_per_round": 2}
    folder = run(keys, stop_after=3).folder
    for _ in range(2):
        flip(folder / "checkpoint.safetensors")
        assert "checkpoint of round 2" in resumed(folder, stop_after=3)
    assert resumed(folder) == ""
    assert_identical(folder, run(keys).folder)


def test_with_no_good_checkpoint_the_run_is_replayed_and_its_ledger_stands(run):
    keys = KEYS | {"strategy.name": "fedavg", "privacy.noise_multiplier": 1.0}
    keys |= {"privacy.noise_seed": 0}
    stopped = run(keys, stop_after=4)
    ledger = (stopped.folder / "ledger.jsonl").read_bytes()
    for path in stopped.folder.glob("checkpoint*"):
        flip(path)
    assert "replayed from round 1" in resumed(stopped.folder, stop_after=1)
    assert (stopped.folder / "ledger.jsonl").read_bytes() == ledger
    again = fedsim.resume(stopped.folder, stop_after=2, quiet=True)
    assert again.summary["epsilon"] == stopped.summary["epsilon"]
    assert_identical(fedsim.resume(stopped.folder, quiet=True).folder, run(keys).folder)


def test_the_other_stored_tensors_are_checked_when_they_are_read(run):
    folder = run(KEYS | {"record.clients": [0], "record.truth": True}).folder
    for pattern in ("model.*", "start.*", "updates/*", "truth/*"):
        flip(path := next(folder.glob(pattern)))
        with pytest.raises(fedsim.InputError, match="checksum does not match"):
            load_tensors(path, "")
    with pytest.raises(fedsim.InputError, match=r"model\.safetensors is damaged"):
        fedsim.load_model(folder)
    with pytest.raises(fedsim.InputError, match=r"start\.safetensors is damaged"):
        fedsim.resume(folder)


def test_a_power_cut_while_a_row_is_amended_loses_no_row(monkeypatch):
    folder = RunFolder(Path.cwd())
    for round in (1, 2):
        folder.append_metrics({"round": round, "devices": {"a": 1}})
    folder.amend_metrics({"devices": {"b": 2}})
    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", lambda *_, **__: None)
        folder.amend_metrics({"loss": 3})
    folder.metrics.write_bytes(folder.metrics.read_bytes()[:-20])
    whole = [
        {"round": 1, "devices": {"a": 1}},
        {"round": 2, "devices": {"a": 1, "b": 2}, "loss": 3},
    ]
    assert folder.read_metrics() == whole
    folder.rewind_metrics(2)
    assert [json.loads(line) for line in folder.metrics.read_text().splitlines()] == whole
    assert not folder.amended_row.exists()
