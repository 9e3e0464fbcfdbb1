"""What a device's owner decides: the privacy budget, the hours, and which apps may run."""

import tomllib
from datetime import datetime
from pathlib import Path

import pytest
from opacus.accountants.analysis.rdp import compute_rdp, get_privacy_spent
from support import invoke

from fedsim.core.errors import InputError, RefusalError
from fedsim.deploy.device_ledger import DeviceLedger, RoundCost
from fedsim.federation.stages.privacy.settings import PrivacySettings
from fedsim.runtimes.superlink.apps import App
from fedsim.runtimes.superlink.device_bundle import DeviceBundle
from fedsim.runtimes.superlink.device_settings import DeviceSettings
from fedsim.runtimes.superlink.portable import write_files
from fedsim.training.settings import ClientSettings

ORDERS = [1 + tenths / 10 for tenths in range(1, 100)] + list(range(11, 64))
BY_SAMPLE = RoundCost("sample", 1.5, 0.1, 10)
BY_CLIENT = RoundCost("client", 4.0)


def opacus(*mechanisms):
    each = (compute_rdp(q=q, noise_multiplier=z, steps=n, orders=ORDERS) for q, z, n in mechanisms)
    return get_privacy_spent(orders=ORDERS, rdp=sum(each), delta=1e-5)[0]


def terms(**given):
    return DeviceSettings(server="localhost", **given)


@pytest.mark.parametrize(
    ("privacy", "cost"),
    [
        ({"unit": "sample"}, RoundCost("sample", 3, 0.32, 8)),
        ({"noise_at": "client"}, RoundCost("client", 1.5)),  # two steps differ by twice the norm
        ({"noise_at": "server"}, RoundCost()),
    ],
)
def test_a_device_counts_only_its_own_noise(privacy, cost):
    client = ClientSettings(epochs=2, batch_size=32)
    assert RoundCost.of(PrivacySettings(noise_multiplier=3, **privacy), client, 100) == cost


def test_the_ledger_adds_up_runs_survives_a_crash_and_stops_before_the_budget(tmp_path):
    budget = terms(max_epsilon=opacus((0.1, 1.5, 30), (1, 4, 2)) * 1.01)
    ledger = DeviceLedger(tmp_path)
    for round in (1, 2):
        ledger.charge(budget, BY_CLIENT, "first", round)
    with (tmp_path / "ledger.jsonl").open("a") as file:
        file.write('{"run": "cut short')
    ledger = DeviceLedger(tmp_path)
    assert ledger.rounds_left(budget, BY_SAMPLE, 10**6) == 3
    for _ in range(3):
        ledger.charge(budget, BY_SAMPLE, "second", 1)
    with pytest.raises(RefusalError, match="past its owner's max_epsilon"):
        ledger.charge(budget, BY_SAMPLE, "second", 2)
    spent = DeviceLedger(tmp_path).epsilon(budget)
    assert spent == pytest.approx(opacus((0.1, 1.5, 30), (1, 4, 2)), rel=2e-3)


def test_a_budget_admits_no_run_that_it_cannot_count(tmp_path):
    ledger = DeviceLedger(tmp_path)
    with pytest.raises(RefusalError, match="protects each sample"):
        ledger.charge(terms(max_epsilon=100), RoundCost(), "run", 1)
    with pytest.raises(RefusalError, match="protects each client"):
        ledger.charge(terms(max_epsilon=100, privacy_unit="client"), BY_SAMPLE, "run", 1)
    ledger.charge(terms(), RoundCost(), "run", 1)
    with pytest.raises(RefusalError, match="an earlier run did not protect"):
        DeviceLedger(tmp_path).charge(terms(max_epsilon=100), BY_SAMPLE, "run", 1)


def test_init_and_add_write_the_scenarios_protection_as_the_least():
    keys = ["rounds=4", "server.secure_aggregation=true", "privacy.noise_at=client"]
    keys += ["privacy.noise_multiplier=6", "strategy.name=fedavg", "server.clients_per_round=5"]
    where = ["--server=localhost", "--devices=5", *(f"--set={key}" for key in keys)]
    assert invoke("deploy", "init", "demo", *where).exit_code == 0
    assert invoke("deploy", "add", "deployment/server", "late").exit_code == 0
    for folder in ("deployment/devices/device-0", "late"):
        stated = tomllib.loads(Path(folder, "device.toml").read_text())
        assert (stated["require_secure_aggregation"], stated["min_cohort"]) == (True, 3)
        assert stated["privacy_unit"] == "client"
        assert 0 <= stated["max_epsilon"] - opacus((1, 3, 4)) < 0.011


def test_a_target_epsilon_becomes_the_apps_noise_and_the_devices_budget():
    keys = ["rounds=4", "privacy.noise_at=client", "privacy.epsilon=3", "strategy.name=fedavg"]
    where = ["--server=localhost", "--devices=2", *(f"--set={key}" for key in keys)]
    assert invoke("deploy", "init", "demo", *where).exit_code == 0
    bundle = Path("deployment/devices/device-0")
    noise = tomllib.loads((bundle / "app/app.toml").read_text())["privacy"]["noise_multiplier"]
    assert opacus((1, noise / 2, 4)) == pytest.approx(3, abs=0.02)
    budget = tomllib.loads((bundle / "device.toml").read_text())["max_epsilon"]
    assert budget == pytest.approx(3, abs=0.02)


@pytest.mark.parametrize(
    ("hours", "time", "left"),
    [
        ("22:00-06:00", "23:00", 7),
        ("22:00-06:00", "05:30", 0.5),
        ("22:00-06:00", "06:00", -16),
        ("9 \N{EN DASH} 17", "08:00", -1),
        ("18:30-24:00", "18:30", 5.5),
    ],
)
def test_hours_may_pass_midnight(hours, time, left):
    assert (
        terms(hours=hours).seconds_left(datetime.fromisoformat(f"2027-01-04 {time}")) == 3600 * left
    )


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('hours = "nights"', "two times of day"),
        ('hours = "8-8"', "leave it out"),
        ("max_epsilom = 3", "Did you mean 'max_epsilon'"),
        ("min_cohort = 1", "greater than or equal to 2"),
    ],
)
def test_a_mistake_in_the_terms_is_named(line, words, tmp_path):
    (tmp_path / "device.toml").write_text(f'server = "localhost"\n{line}')
    with pytest.raises(InputError, match=words):
        DeviceBundle(tmp_path).settings()


def test_approval_shows_what_a_terminal_would_hide_and_needs_a_yes(tmp_path):
    Path("ca.crt").touch()
    first = App({"app.toml": b"a = 1\n"})
    bundle = DeviceBundle.create(tmp_path / "device", Path("ca.crt"), first, terms())
    assert "No app is waiting" in invoke("deploy", "approve", bundle.folder).stdout
    offered = App(first.files | {"net.py": b"steal()\x1b[2K\rpass\n"})
    write_files(bundle.offered, offered.files)
    unanswered = invoke("deploy", "approve", bundle.folder)
    assert "+steal()\\x1b[2K\n+pass\n" in unanswered.stdout
    assert "app.toml" not in unanswered.stdout
    assert (unanswered.exit_code, bundle.trusts(offered)) == (1, False)
    invoke("deploy", "approve", bundle.folder, "--yes")
    assert bundle.trusted() == [first.digest, offered.digest]
    write_files(bundle.offered, {"app.toml": b"a = 2\n"})
    assert "net.py" not in invoke("deploy", "approve", bundle.folder).stdout
