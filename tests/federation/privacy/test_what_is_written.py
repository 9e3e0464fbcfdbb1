"""Epsilon is true of what a run writes: its noise, its specification, its metrics and pictures."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from support import assert_identical, blobs, invoke, on_quadratic, sets, weights
from torch import nn

import fedsim
from fedsim.data.private_checksum import is_same_data
from fedsim.federation.stages.privacy.accounting import epsilon
from fedsim.training.noise import FRESH_NOISE, SecretNoise, SeededNoise

NOISE = {"privacy.noise_multiplier": 0.1, "rounds": 3, "partition.clients": 4}
PLACES = {
    "server": {},
    "amplified": {"server.sampling": "poisson", "server.clients_per_round": 2},
    "client": {"privacy.noise_at": "client"},
    "sample": {"privacy.unit": "sample"},
}
FEDAVG = {"strategy.name": "fedavg"}
KEYED = SecretNoise("5a" * 32)


def differ(one, other):
    return not all(map(torch.equal, weights(one.folder).values(), weights(other.folder).values()))


@pytest.mark.parametrize("keys", PLACES.values(), ids=PLACES)
def test_noise_repeats_only_with_a_seed(keys, run):
    secret, again = (run(NOISE | keys, data=blobs()) for _ in range(2))
    assert differ(secret, again)
    assert not secret.summary["privacy"]["simulated"]
    seeded = [run(NOISE | keys | {"privacy.noise_seed": n}, data=blobs()) for n in (7, 7, 8)]
    assert_identical(seeded[0].folder, seeded[1].folder)
    assert differ(seeded[0], seeded[2])
    assert seeded[0].summary["privacy"]["simulated"]


@pytest.mark.parametrize("keys", PLACES.values(), ids=PLACES)
def test_a_run_goes_on_with_its_own_key_and_drops_it_at_the_end(keys, run):
    folder = run(NOISE | keys, data=blobs(), stop_after=1).folder
    key = (folder / "noise.key").read_bytes().strip()
    assert (folder / "noise.key").stat().st_mode & 0o077 == 0
    fedsim.report(folder)
    holders = [path.name for path in folder.rglob("*.*") if key in path.read_bytes()]
    assert holders == ["noise.key"]
    replayed = shutil.copytree(folder, "replayed")
    for name in ("checkpoint.safetensors", "metrics.jsonl"):
        Path(replayed, name).unlink()
    first, second = (fedsim.resume(f, data=blobs(), quiet=True) for f in (folder, replayed))
    assert_identical(folder, replayed)
    assert first.summary["epsilon"] == second.summary["epsilon"]
    assert not (folder / "noise.key").exists()


def lose_key_and_checkpoint(folder):
    for name in ("noise.key", "checkpoint.safetensors", "checkpoint-previous.safetensors"):
        (folder / name).unlink(missing_ok=True)


def test_rounds_that_are_replayed_with_other_noise_are_charged_again(run):
    folder = run(on_quadratic(5, 0.1) | {"privacy.noise_multiplier": 2}, stop_after=3).folder
    lose_key_and_checkpoint(folder)
    assert fedsim.resume(folder, quiet=True).summary["epsilon"] == epsilon(1, 2, 3 + 5, 1e-5)


@pytest.mark.parametrize(("schedule", "charged"), [("constant", 6), ("cosine", 3 + 6)])
def test_a_replay_at_other_rates_does_not_reuse_the_noise(schedule, charged, run):
    keys = {"privacy.noise_multiplier": 2, "client.lr_schedule": schedule}
    folder = run(on_quadratic(5, 0.1) | keys, stop_after=3).folder
    (folder / "checkpoint.safetensors").unlink()
    summary = fedsim.resume(folder, overrides={"rounds": 6}, quiet=True).summary
    assert summary["epsilon"] == epsilon(1, 2, charged, 1e-5)


def test_a_diverged_run_drops_its_key(run):
    with pytest.raises(fedsim.RunError, match="diverged"):
        run(NOISE | {"privacy.noise_multiplier": 1e5}, stop_after=2, out="run")
    assert not Path("run/noise.key").exists()


def test_a_run_stops_before_retried_rounds_take_it_past_its_target(run, caplog):
    folder = run(on_quadratic(5, 0.1) | {"privacy.epsilon": 3}, stop_after=3).folder
    lose_key_and_checkpoint(folder)
    summary = fedsim.resume(folder, quiet=True).summary
    assert (summary["status"], summary["rounds"]) == ("stopped", 2)
    assert 2.99 < summary["epsilon"] <= 3
    assert "past privacy.epsilon = 3" in caplog.text


def test_a_seeded_run_says_that_it_is_not_private_and_a_secret_cohort_shows_in_no_figure():
    seeded = invoke("run", "--out=seeded", *sets(NOISE | FEDAVG | {"privacy.noise_seed": 0}))
    assert "not private" in seeded.stdout
    secret = invoke("run", "--out=secret", *sets(NOISE | FEDAVG | PLACES["amplified"]))
    assert secret.exit_code == 0
    assert "not private" not in secret.stdout + secret.stderr
    rows = map(json.loads, Path("secret/metrics.jsonl").read_text().splitlines())
    shown = {"round", "lr", "test_loss", "test_accuracy", "epsilon", "secret_noise"}
    assert all(row.keys() == shown for row in rows)
    summary = json.loads(Path("secret/summary.json").read_text())
    assert not summary.keys() & {"seconds", "bytes_up", "local_steps", "gradient_evaluations"}
    assert invoke("report", "secret").exit_code == 0


def test_amplified_cohorts_do_not_follow_from_the_scenario(run):
    """Client i moves the model by 2^i, so without noise the model spells out the cohort."""
    keys = on_quadratic(1, 1.0, dimension=1, centres=[2.0**i for i in range(40)])
    keys |= {"server.sampling": "poisson", "server.clients_per_round": 20}
    keys |= {"privacy.noise_multiplier": 0, "privacy.clip_norm": 2.0**50}
    assert run(keys).model.x.item() != run(keys).model.x.item()


@pytest.mark.parametrize("source", [KEYED, FRESH_NOISE, SeededNoise(3)], ids=str)
def test_noise_is_normal_and_independent_between_labels_and_coordinates(source):
    labels = np.array([1, 2], np.uint64)
    first, second = source.add_to(torch.zeros(2, 100_001, dtype=torch.float64), 3.0, labels) / 3
    assert stats.kstest(first, "norm").pvalue > 1e-6
    for one, other in ((first, second), (first[:50_000] ** 2, first[50_001:] ** 2)):
        assert abs(stats.pearsonr(one, other).statistic) < 0.03


def test_a_key_draws_the_same_for_a_label_whatever_else_is_drawn():
    labels = np.arange(3, dtype=np.uint64)
    together = KEYED.add_to(torch.zeros(3, 5), 1.0, labels)
    assert torch.equal(KEYED.add_to(torch.zeros(1, 5), 1.0, labels[2:]), together[2:])
    assert KEYED.bits(labels)[2] == KEYED.bits(labels[2:])[0]
    assert FRESH_NOISE.bits(labels)[0] != FRESH_NOISE.bits(labels)[0]


@pytest.mark.parametrize("value", [0.0, 1e-3, 0.7])
def test_the_low_bits_of_a_noised_value_do_not_show_what_it_was(value):
    """In a plain float32 sum, a result near 0 has fine bits only if the value was 0."""
    noised = KEYED.add_to(torch.full((1, 100_000), value), 1.0, np.zeros(1, np.uint64))
    points = noised.double() * 2**20
    assert torch.equal(points, points.round())
    assert (points % 2).mean().item() == pytest.approx(0.5, abs=0.01)


def written_specifications(run, keys, write):
    """Of two runs that differ in one training sample."""
    for secret in (False, True):
        data = write(secret)
        folder = run(NOISE | {"rounds": 1} | keys, data=data).folder
        yield json.loads((folder / "run.json").read_text())["data"]


def test_a_tables_scaling_and_categories_do_not_show_a_clients_row(run):
    def write(secret):
        rows = [f"{n % 7},{'AB'[n % 2]},{'ab'[n % 3 == 0]}" for n in range(60)]
        rows[0] = "900,HIV clinic,a" if secret else rows[0]
        Path("t.csv").write_text("\n".join(["x,ward,y", *rows]))

    keys = {"data.name": "table", "data.path": "t.csv"}
    usual, other = written_specifications(run, keys, write)
    assert usual == other
    assert other["features"] == ["x", "ward=A", "ward=B"]


def test_categories_keep_their_meaning_when_those_of_clients_alone_are_dropped(run):
    rows = [f"{'A' if n == 0 else 'BC'[n % 2]},{n % 2}" for n in range(200)]
    Path("t.csv").write_text("\n".join(["ward,y", *rows]))
    keys = {"data.name": "table", "data.path": "t.csv", "model.name": "linear", "rounds": 20}
    result = run(NOISE | keys | {"privacy.noise_seed": 0})
    assert result.model(torch.eye(2)).argmax(dim=1).tolist() == [0, 1]


def test_a_vocabulary_does_not_show_a_clients_word(run):
    def write(secret):
        rows = [f"pump is {('fine', 'loud')[n % 2]},{n % 2}" for n in range(40)]
        Path("test.csv").write_text("\n".join(["text,label", *rows]))
        rows[0] = "pump leaks,0" if secret else rows[0]
        Path("train.csv").write_text("\n".join(["text,label", *rows]))

    keys = {"data.name": "text", "data.path": ".", "data.length": 4}
    usual, other = written_specifications(run, keys, write)
    assert usual == other


def test_the_range_of_images_and_the_scaling_of_targets_do_not_show_a_clients_sample(run):
    def write(secret):
        generator = torch.Generator().manual_seed(0)
        images, targets = (torch.randn(s, generator=generator) for s in ((40, 1, 4, 4), 40))
        images[0] *= 1 + 9 * secret
        targets[0] += 9 * secret
        return (images[:30], targets[:30]), (images[30:], targets[30:])

    usual, other = written_specifications(run, {"data.standardize": True}, write)
    assert usual == other


def test_only_its_owner_can_test_a_guess_against_the_checksum_of_the_data(run, monkeypatch):
    def checksum(value, user):
        monkeypatch.setenv("XDG_STATE_HOME", str(Path(user).absolute()))
        inputs, labels = blobs()
        inputs[0] = value
        data = (inputs[:60], labels[:60]), (inputs[60:], labels[60:])
        manifest = run(NOISE | {"rounds": 0}, data=data).folder / "run.json"
        return json.loads(manifest.read_text())["data_checksum"]

    published = checksum(1, "owner")
    assert [is_same_data(checksum(v, "owner"), published) for v in (1, 2)] == [True, False]
    right, wrong = (checksum(value, "stranger").split(":") for value in (1, 2))
    assert {*right} & {*published.split(":")} == {*wrong} & {*published.split(":")} == {right[0]}


def test_without_samples_of_its_own_the_server_scales_nothing(run):
    keys = NOISE | {"data.test_fraction": 0, "data.standardize": True}
    with pytest.raises(fedsim.InputError, match=r"the scaling .* data.standardize = false"):
        run(keys, data=blobs())
    images = torch.randn(20, 1, 4, 4), torch.arange(20) % 2
    assert run(keys | {"data.standardize": False}, data=images).summary["status"] == "completed"


def test_a_picture_of_the_fit_shows_no_clients_sample(run, monkeypatch):
    drawn = []
    monkeypatch.setattr("fedsim.experiments.runs.result.draw_fit", lambda *all: drawn.extend(all))
    inputs = torch.linspace(0, 1, 50)[:, None]
    run(NOISE, data=((inputs[:40], inputs[:40]), (inputs[40:], inputs[40:])))
    assert [len(samples) for samples in drawn[1:3]] == [10, 10]


def normalised():
    torch.manual_seed(0)
    return nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 3))


@pytest.mark.parametrize("place", ["server", "client"])
def test_batch_norm_gets_the_statistics_of_the_servers_samples(place, run):
    inputs, labels = blobs(600)
    inputs = 50 + 20 * inputs
    data = (inputs[:300], labels[:300]), (inputs[300:], labels[300:])
    keys = NOISE | PLACES[place] | {"privacy.noise_seed": 0, "rounds": 10}
    result = run(keys, model=normalised(), data=data)
    norm, (deviation, mean) = result.model[0], torch.std_mean(inputs[300:], dim=0)
    assert ((norm.running_mean - mean).abs() < 0.15 * deviation).all()
    assert norm.running_var.sqrt().tolist() == pytest.approx(deviation.tolist(), rel=0.1)
    assert result.summary["test_loss"] < math.log(3) / 2


@pytest.mark.parametrize(
    ("keys", "model", "message"),
    [
        ({"data.test_fraction": 0, "data.standardize": False}, normalised, "no samples of its own"),
        (PLACES["client"] | {"strategy.name": "isgd"}, normalised, "no one model"),
        ({"model.name": "width-2-classifier"}, None, "computed from all the samples"),
        (PLACES["sample"] | {"selection.kind": "random"}, None, "which others are kept"),
    ],
)
def test_what_would_be_wrong_or_void_the_guarantee_is_refused(keys, model, message, run):
    with pytest.raises(fedsim.InputError, match=message):
        run(NOISE | keys, model=model, data=blobs(), out="run")
    assert not Path("run").exists()
