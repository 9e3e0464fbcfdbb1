from pathlib import Path

import numpy as np
import pytest
from support import QUADRATIC, Point, assert_agree, assert_identical, checkpoint, quadratics

import fedsim
from fedsim.federation.schedulers.devices import SimulatedDevices

# A model of 8 bytes: at 64 bits a second it takes one second each way.
SLOW_LINE = {"devices.upload": 64e-6, "devices.download": 128e-6}


def points(run, keys, **arguments):
    Path("devices.csv").write_text("speed\n1\n2\n0.5\n")
    keys = QUADRATIC | SLOW_LINE | {"devices.path": "devices.csv", "client.lr": 1.0} | keys
    return run(keys, model=Point(), data=quadratics([1.0, 4.0, 100.0], [2, 4, 3]), **arguments)


def test_a_round_lasts_as_long_as_its_slowest_client(run):
    result = points(run, {"rounds": 2, "server.log_clients": True})
    assert result.metrics[0]["clients"]["client_seconds"] == pytest.approx([3.5, 3.5, 7.5])
    assert result.summary["simulated_seconds"] == pytest.approx(15)


def test_a_late_client_is_left_out_and_the_round_ends_at_the_deadline(run):
    result = points(run, {"server.deadline": 4})
    (row,) = result.metrics
    assert (row["dropped"], row["simulated_seconds"]) == ({"late": [2]}, 4)
    assert (result.summary["rejected_updates"], result.model.x.item()) == (0, pytest.approx(3))


def test_a_late_client_keeps_its_old_state(run):
    result = points(run, {"server.deadline": 6, "strategy.name": "scaffold"})
    assert checkpoint(result.folder)["clients"].tolist() == [0, 1]


def test_a_round_that_too_few_finish_does_not_count(run):
    result = points(run, {"server.deadline": 4, "server.quorum": 3})
    assert (result.metrics[0]["void"], result.model.x.item()) == (True, 0)
    assert points(run, {"server.deadline": 1}).summary["void_rounds"] == 1


def test_stopping_early_meets_a_deadline_that_the_full_work_misses(run):
    keys = {"client.epochs": 200, "client.lr": 0.4, "server.deadline": 100}
    exact, inexact = (points(run, keys | {"strategy.name": n}) for n in ("fedadmm", "fedadmm-in"))
    assert (exact.metrics[0]["dropped"], inexact.metrics[0].get("dropped")) == (
        {"late": [0, 1, 2]},
        None,
    )


@pytest.mark.parametrize("name", ["fedavg", "fedadmm-insa", "isgd"])
def test_dropping_out_is_being_left_out_of_the_cohort(name, run):
    keys = {"rounds": 4, "strategy.name": name, "client.epochs": 1}
    realistic = keys | {"devices.dropout": 0.3, "devices.speed": [100, 1000]}
    result = run(realistic | {"server.deadline": 0.4})
    absent = [{c for own in row["dropped"].values() for c in own} for row in result.metrics]
    assert {why for row in result.metrics for why in row["dropped"]} == {"late", "offline"}
    cohorts = [sorted(set(range(10)) - gone) for gone in absent]
    assert_agree(result.folder, run(keys | {"server.cohorts": cohorts}).folder)


def test_the_clock_changes_no_result_and_survives_a_resume(run):
    keys = {"rounds": 3, "devices.speed": {"median": 50, "sigma": 2}}
    whole, part = run(keys), run(keys, stop_after=1)
    fedsim.resume(part.folder, quiet=True)
    assert_identical(whole.folder, part.folder)
    assert_agree(whole.folder, run({"rounds": 3}).folder, 0)


def test_speeds_and_absences_follow_their_distributions():
    devices = SimulatedDevices(speed={"median": 50, "sigma": 0.5}, upload=[2, 4], dropout=0.2)
    clock = devices.clock(40_000, 0, None)
    logs = np.log(clock.speed)
    assert (logs.mean(), logs.std()) == pytest.approx((np.log(50), 0.5), abs=0.01)
    assert (clock.upload.mean(), clock.upload.var()) == pytest.approx((3, 1 / 3), abs=0.01)
    first, second = (clock.offline(round, np.arange(40_000)) for round in (1, 2))
    assert (first.mean(), (first & second).mean()) == pytest.approx((0.2, 0.04), abs=0.005)


def test_a_spreadsheets_device_table_is_read_as_a_clean_one():
    text = "Our phones\r\n\r\nModel; Speed ;Drop-out;CLIENT\r\nA;1,5;10%;1\r\nB;20;0;0\r\n"
    Path("devices.csv").write_text(text, encoding="utf-16")
    clock = SimulatedDevices(path="devices.csv").clock(2, 0, None)
    assert (clock.speed.tolist(), clock.dropout.tolist()) == ([20, 1.5], [0, 0.1])


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("speed\n1\n", "1 rows for 2 clients"),
        ("speed\n1\n0\n", "line 3, column 'speed': '0' must be a number above zero"),
        ("speed,dropout\n1,5\n1,0\n", "'5' must be a number from 0 to 1"),
        ("speed,upload\n1,\n1,2\n", "line 2, column 'upload': '' must be"),
        ("client,speed\n1,1\n2,1\n", "'2' must be a number from 0 to 1 that no other"),
        ("speed,uplaod\n1,1\n1,1\n", "If that is 'upload'"),
        ("speed,Upload (kB/s)\n1,1\n1,1\n", "If that is 'upload'"),
        ("a,b\n1,1\n1,1\n", "none of the columns"),
    ],
)
def test_a_wrong_device_table_is_refused_with_its_place(text, complaint):
    Path("devices.csv").write_text(text)
    with pytest.raises(fedsim.InputError, match=complaint):
        SimulatedDevices(path="devices.csv").clock(2, 0, None)


def test_absent_clients_do_not_hide_a_divergence(run):
    with pytest.raises(fedsim.RunError, match="diverged in round 1"):
        run({"client.lr": 1e20, "devices.dropout": 0.3})


def test_a_client_is_recorded_when_it_first_is_online(run):
    result = run({"rounds": 8, "devices.dropout": 0.5, "record.clients": [0, 1, 2, 3]})
    assert len(list((result.folder / "updates").iterdir())) == 4


def test_with_a_clock_cohorts_are_no_secret_and_epsilon_is_not_amplified(run):
    keys = {"rounds": 1, "privacy.noise_multiplier": 1.0, "devices.speed": 10}
    result = run(keys | {"server.sampling": "poisson", "server.clients_per_round": 4})
    assert result.summary["epsilon"] == pytest.approx(4.7285, abs=1e-3)


def test_a_drawn_chance_of_dropping_out_is_at_most_1():
    clock = SimulatedDevices(dropout={"median": 0.5, "sigma": 3}).clock(1000, 0, None)
    assert clock.dropout.max() == 1
    assert np.median(clock.dropout) == pytest.approx(0.5, rel=0.3)
