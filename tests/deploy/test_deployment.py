"""One real server and two real devices, which the tests of this file use in turn."""

import json
import re
import shutil
import ssl
import time
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch
from chaos import behind_relays, survive
from deployments import NAMES, NEEDS_NGINX, rounds_of, until
from fedsim.attacks import attack
from safetensors.torch import load_file
from support import assert_agree, checkpoint, invoke
from torch import nn

from fedsim import RunError, load_model
from fedsim.deploy.device import join
from fedsim.experiments.run_folder import RunFolder
from fedsim.runtimes.superlink import keys
from fedsim.runtimes.superlink.enrolment import versions

pytestmark = [pytest.mark.xdist_group("processes"), NEEDS_NGINX]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with behind_relays(tmp_path_factory.mktemp("deployment")) as site:
        yield site


def test_an_app_runs_only_once_the_owners_trust_it(site):
    result, folder = site.submit("new", {"strategy.name": "fedprox"})
    assert result.exit_code == 1
    assert "south refused: it does not trust the app" in result.stderr
    digest = result.stderr.split("the app ")[-1][:64]
    south = until(lambda: (own := site.status()["details"]["south"])["problem"] and own)
    assert (digest in south["problem"], south["version"]) == (True, versions())
    assert site.metrics()["fedsim_device_problem", "south"].labels["reason"] == south["problem"]
    with (site.device("north") / "trusted-apps.txt").open("a") as file:
        file.write(f"\r\n {digest.upper()}  # FedProx")
    shown = invoke("deploy", "approve", site.device("south"), "--yes").stdout
    assert '\n-name = "fedavg"\n+name = "fedprox"\n' in shown
    result = invoke("deploy", "resume", folder)
    assert "completed" in result.stdout, result.stderr
    assert "round 3/3" in result.stderr
    assert site.status()["runs"]["new"] == {"status": "completed", "round": 3, "rounds": 3}
    assert site.metrics()["fedsim_run_round", "new"].value == 3
    assert invoke("report", folder).exit_code == 0
    assert "<td>south</td>" in (folder / "report.html").read_text()
    table = site.root / "all.csv"
    on_device = invoke("predict", site.device("south") / "state/models/new", table)
    assert on_device.stdout == invoke("predict", folder, table).stdout != ""


@pytest.mark.parametrize(
    "keys",
    [
        {"strategy.name": "fedbn", "partition.test_fraction": 0.25, "client.epochs": 9},
        {"strategy.name": "power-of-choice", "server.clients_per_round": 1},
    ],
    ids=lambda keys: keys["strategy.name"],
)
def test_devices_keep_layers_score_their_own_test_parts_and_answer_polls(keys, site, run):
    folder = site.begin(keys["strategy.name"], keys)
    last = site.finish(folder)[-1]
    if "partition.test_fraction" in keys:
        assert round(last["personal_accuracy"] * 11, 9) % 1 == 0  # 8 and 3 samples are held out
        assert 0.5 < last["personal_accuracy_worst_tenth"] <= last["personal_accuracy_mean"]
        assert site.stored_state("north", folder)["client/fedsim.kept.buffers"][0, -1] == 3 * 9 * 3
        assert load_file(folder / "model.safetensors")["1.num_batches_tracked"] == 0
        own = load_model(site.device("north") / "state/models/fedbn").state_dict()
        assert own["1.num_batches_tracked"] == 3 * 9 * 3
        assert own["0.weight"].equal(load_file(folder / "model.safetensors")["0.weight"])
    else:
        assert_agree(folder, run(keys, site.root / "study.toml").folder)
        assert (last["polled"], last["cohort"]) == (2, 1)


@pytest.mark.slow
def test_asynchronous_rounds_go_on_while_a_device_stalls_and_take_its_stale_update(site, run):
    keys = {"strategy.name": "fedasync", "rounds": 25, "server.log_clients": True}
    stall = site.device("south") / "stall"
    stall.touch()
    folder = site.begin("async", keys)
    try:
        until(lambda: len(RunFolder(folder).read_metrics()) >= 3)
    finally:
        stall.unlink()
    rows = site.finish(folder)
    first = next(row for row in rows if row["clients"]["id"] == [1])
    assert first["staleness"] == first["round"] - 1 >= 3
    assert {row["cohort"] for row in rows} == {1}
    model = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
    model.load_state_dict(load_file(folder / "model.safetensors"))
    pooled = run({"rounds": 0}, site.root / "study.toml", model=model)
    assert rows[-1]["train_loss"] == pytest.approx(pooled.summary["train_loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("strategy", "compression"),
    [
        ("fedavg", {"compression.kind": "top-k", "compression.fraction": 0.3}),
        ("fedadmm-insa", {}),
        pytest.param("fedadmm-cohort", {}, marks=pytest.mark.slow),
        ("scaffold", {"server.secure_aggregation": True}),
        ("isgd", {"compression.bits": 5}),
    ],
)
def test_devices_give_the_simulations_model_and_metrics(strategy, compression, site, run):
    keys = {"strategy.name": strategy, "client.epochs": 2} | compression
    folder, local = site.begin(strategy, keys), run(keys, site.root / "study.toml")
    rows = site.finish(folder)
    assert_agree(folder, local.folder)
    assert bool((site.device("north") / "sent").read_text()) != any(
        "compression" in k for k in keys
    )
    for row in rows:
        north, south = (row["device_metrics"][name]["train_loss"] for name in NAMES)
        assert (row["participants"], row["unevaluated"]) == (NAMES, [])
        assert min(north, south) < row["train_loss"] < max(north, south)
    for name in ("train_loss", "train_accuracy", "local_epochs", "bytes_up"):
        assert [row[name] for row in rows] == pytest.approx(
            [row[name] for row in local.metrics], abs=1e-5
        )


@pytest.mark.slow
def test_lost_requests_and_answers_change_nothing(site, run):
    faults = [("dropped", 0)] * 3 + [("cut", 0)]
    assert len(survive(site, run, "lossy", {"strategy.name": "scaffold"}, faults, 1e-5)) == 4


def test_samples_are_recorded_only_where_the_owner_allows_it(site):
    settings = site.device("north") / "device.toml"
    settings.write_text(settings.read_text().replace("samples = false", "samples = true"))
    folder = site.begin("recorded", {"rounds": 1, "record.truth": True})
    site.finish(folder)
    assert [path.name for path in (folder / "truth").iterdir()] == ["round-1-client-0.safetensors"]
    shutil.copytree(folder, "copy")
    logs = {name: (site.device(name) / "state/device.log").read_text() for name in NAMES}
    assert "The server records this device's update and its samples in round 1" in logs["north"]
    assert re.search(
        r"\d:\d\d\S+ The server records this device's update in round 1", logs["south"]
    )
    assert attack("copy", client=1, options={"iterations": 3}, quiet=True)["status"] == "completed"


@pytest.mark.slow
def test_late_and_misshapen_replies_leave_no_state_but_are_charged(site):
    privacy = {"privacy.noise_at": "client", "privacy.noise_multiplier": 0.01}
    privacy |= {"privacy.buffers": "send"}  # the server has no samples to compute them from
    keys = {"strategy.name": "fedadmm", "server.quorum": 1, "server.deadline": 4, "rounds": 10_000}
    folder = site.begin("faults", keys | privacy)

    def dropped(why):
        return [row for row in RunFolder(folder).read_metrics() if row.get("dropped") == {why: [1]}]

    # On a busy machine a device may miss the first deadlines, and then has no state yet.
    until(lambda: any("dropped" not in row for row in RunFolder(folder).read_metrics()))
    site.stall("south", folder, 1)
    until(lambda: dropped("late"))
    assert site.status()["last_heard"]["south"] > time.time() - 30
    (site.device("south") / "garble").touch()
    (site.device("south") / "stall").unlink()
    until(lambda: dropped("misshapen"))
    (site.device("south") / "fail").touch()
    until(lambda: dropped("refused"))
    assert invoke("deploy", "stop", folder).exit_code == 0
    until(lambda: RunFolder(folder).status() == "stopped")
    (site.device("south") / "garble").unlink()
    (site.device("south") / "fail").unlink()
    assert "patient" in (site.root / "south.log").read_text()
    assert "patient" not in (folder / "log.txt").read_text()
    assert "Rejected a reply from south: late" in (folder / "log.txt").read_text()
    summary = RunFolder(folder).read_summary()
    assert summary["devices"]["north"]["rounds"] > summary["devices"]["south"]["rounds"] > 0
    assert summary["unevaluated"] == ["south"]
    assert_sums_agree(site, folder)
    ledger = [json.loads(line) for line in (folder / "ledger.jsonl").read_text().splitlines()]
    assert ledger[dropped("late")[0]["round"] - 1]["clients"] == [0, 1]
    assert json.loads((folder / "summary.json").read_text())["privacy"]["simulated"] is False


def assert_sums_agree(site, folder):
    """The server's sums are those of alpha (beta u - lambda) and of alpha beta."""
    server = checkpoint(folder)
    sizes = np.array(json.loads((folder / "run.json").read_text())["devices"]["sizes"])
    states = [site.stored_state(name, folder) for name in NAMES]
    terms = [
        (
            share * (s["client/penalty"] * s["client/model"] - s["client/dual"]),
            share * s["client/penalty"],
        )
        for share, s in zip(sizes / sizes.sum(), states, strict=True)
    ]
    for name, parts in zip(
        ("server/numerator", "server/denominator"), zip(*terms, strict=True), strict=True
    ):
        torch.testing.assert_close(
            server[name].flatten(), sum(parts).flatten().double(), atol=1e-5, rtol=0
        )


PLANTING = """
import torch
from fedsim import Aggregate
from fedsim.strategies.fedadmm_cohort import FedADMMCohort
from fedsim.strategies.fedavg import FedAvg

class BesideTheModel(FedADMMCohort):
    def broadcast(self, server):
        sent = super().broadcast(server)
        sent["z"][5 * 32 : 6 * 32] -= 100 * (server.round > 2)
        return sent

class Planting(FedAvg):
    def aggregate(self, server, replies):
        model = super().aggregate(server, replies).model.clone()
        model[5 * 32 : 6 * 32] = -100  # the first layer's biases
        return Aggregate(model)
"""


def test_a_device_refuses_planted_weights_unless_its_owner_allows_them(site):
    (site.root / "planting.py").write_text(PLANTING)
    keys = {"model.name": "mlp", "model.hidden": [32]}
    keys |= {"strategy.name": f"{site.root}/planting.py:Planting"}
    site.trust(keys)
    result, folder = site.submit("planted", keys)
    assert "looks built to copy its samples" in result.stderr
    assert rounds_of(folder) == 1
    beside = keys | {"strategy.name": f"{site.root}/planting.py:BesideTheModel"}
    site.trust(beside)
    result, folder = site.submit("beside", beside)
    assert "looks built to copy its samples" in result.stderr
    assert rounds_of(folder) == 2
    faint = keys | {"privacy.noise_at": "client", "privacy.noise_multiplier": 1e-6}
    site.trust(faint)
    assert "looks built to copy its samples" in site.submit("faint", faint)[0].stderr
    allowed = {"refuse_planted_weights": False}
    with site.terms("north", **allowed), site.terms("south", **allowed):
        assert "completed" in site.submit("allowed", keys)[0].stdout


def test_an_owner_can_require_secure_aggregation_over_enough_devices(site):
    secure = {"server.secure_aggregation": True, "rounds": 1}
    with site.terms("south", require_secure_aggregation=True):
        assert "its owner requires secure aggregation" in site.submit("plain", {})[0].stderr
        assert "completed" in site.submit("secure", secure)[0].stdout
    with site.terms("south", min_cohort=3):
        assert "no sum of fewer than 3 updates" in site.submit("few", secure)[0].stderr


@pytest.mark.slow
def test_a_round_without_its_quorum_is_repeated_and_the_run_resumes_with_a_lower_one(site):
    folder = site.begin("quorum", {"rounds": 10_000})
    site.stall("south", folder, 1)
    until(lambda: (site.status()["awaited"] or {}).get("devices") == ["south"])
    assert re.search(
        r"Round \d+ of quorum has waited \d+ s for south",
        invoke("deploy", "status", site.server).stdout,
    )
    (site.device("south") / "fail").touch()
    (site.device("south") / "stall").unlink()
    try:
        until((folder / "error.txt").exists)
        until(lambda: not (folder / "queued").exists())
        assert "lacks its quorum of 2 without south (refused" in (folder / "error.txt").read_text()
        result = invoke(
            "deploy", "resume", folder, "--quorum=1", f"--rounds={rounds_of(folder) + 2}"
        )
    finally:
        (site.device("south") / "fail").unlink()
    assert "The pooled metrics above lack" not in result.stdout  # it can still evaluate
    rows = site.finish(folder)
    assert [row["participants"] for row in rows[-3:]] == [NAMES, ["north"], ["north"]]
    assert not any("void" in row for row in rows)


@pytest.mark.slow
def test_a_run_begins_without_a_device_and_takes_it_in_later(site):
    site.processes["south"].terminate()
    site.processes["south"].wait()
    folder = site.begin("late", {"strategy.name": "fedadmm", "rounds": 10_000}, "--start-with=1")
    until(lambda: rounds_of(folder) >= 2)
    site.start("south")
    until(lambda: RunFolder(folder).read_metrics()[-1]["participants"] == NAMES)
    assert site.wind_up(folder)[0]["participants"] == ["north"]
    assert_sums_agree(site, folder)


@pytest.mark.slow
def test_a_device_is_asked_again_as_soon_as_its_owner_approves(site):
    def approve_once_refused(name):
        until(lambda: "does not trust" in str(site.status()["details"][name]["problem"]))
        assert invoke("deploy", "approve", site.device(name), "--yes").exit_code == 0

    site.processes["south"].terminate()
    site.processes["south"].wait()
    keys = {"strategy.name": "fedadmm-cohort", "strategy.strength": 0.25, "rounds": 10_000}
    _, folder = site.submit("unapproved", keys, "--start-with=1", "--detach")
    approve_once_refused("north")
    until(lambda: rounds_of(folder) >= 2)
    site.start("south")
    approve_once_refused("south")
    until(lambda: RunFolder(folder).read_metrics()[-1]["participants"] == NAMES)
    assert site.wind_up(folder)[0]["participants"] == ["north"]


@pytest.mark.slow
def test_a_run_goes_on_through_a_rotation_of_the_certificate(site):
    folder, old = site.begin("rotation", {"rounds": 10_000}), (site.server / "ca.crt").read_bytes()
    assert invoke("deploy", "rotate", site.server).exit_code == 0
    new = (site.server / "ca.crt").read_bytes()
    for name in NAMES:
        (learnt,) = site.device(name).glob("state/authorities-*")
        until(lambda learnt=learnt: learnt.read_bytes() == new != old)
    assert {row["cohort"] for row in site.wind_up(folder)} == {2}


@pytest.mark.slow
def test_a_killed_device_and_then_a_killed_server_change_nothing(site, run):
    keys = {"strategy.name": "fedadmm-insa", "client.epochs": 2, "rounds": 9}
    folder = site.begin("crashes", keys)
    site.stall("south", folder, 1)
    site.kill("south")
    (site.device("south") / "stall").unlink()
    done = len(RunFolder(folder).read_metrics())
    site.start("south")
    site.stall("north", folder, done + 1)
    site.kill("server")
    (site.device("north") / "stall").unlink()
    site.start("server")
    rows = site.finish(folder)
    assert [(row["round"], row["cohort"]) for row in rows] == [(r, 2) for r in range(1, 10)]
    assert_sums_agree(site, folder)
    assert_agree(folder, run(keys, site.root / "study.toml").folder)


@pytest.mark.parametrize(
    "route",
    [
        "v1/control/start-run",
        "v1/control/register-node",
        "v1/runtime/acquire-task",
        "v1/fleet/register-node",
        "v1/fleet/..%2fcontrol/register-node",
        "v1/fleet/get-run/%2e%2e/%2e%2e/control/start-run",
    ],
)
def test_the_exposed_port_has_only_the_devices_routes(route, site):
    verify = ssl.create_default_context(cafile=site.server / "ca.crt")
    with httpx.Client(
        base_url=f"https://127.0.0.1:{site.port}", verify=verify, trust_env=False
    ) as client:
        assert client.post(route).status_code == 404
        assert client.post("v1/fleet/pull-messages").status_code == 401


def test_strangers_and_wrong_certificates_are_turned_away_with_the_reason(site):
    shutil.copytree(site.device("north"), "copy")
    Path("copy/state/device.key").unlink()
    with pytest.raises(RunError, match="its token has been used"):
        join(Path("copy"), None, None)
    keys.write_certificates(Path("copy"), ["localhost"])
    with pytest.raises(RunError, match=r"certificate .* is not one that this device trusts"):
        join(Path("copy"), None, None)


def test_a_revoked_device_is_shut_out_and_an_added_one_is_registered(site):
    assert invoke("deploy", "add", site.server, "east").exit_code == 0
    assert invoke("deploy", "revoke", site.server, "south").exit_code == 0
    assert site.processes["south"].wait(120) == 3
    assert "was revoked" in (site.root / "south.log").read_text()
    assert site.status()["devices"] == {"east": "offline", "north": "online"}
    assert not list(Path("east").rglob("*.key"))
    assert (site.device("north") / "state/device.key").stat().st_mode & 0o777 == 0o600
