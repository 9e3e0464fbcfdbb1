import json
from pathlib import Path

import numpy as np
import pytest
from support import QUADRATIC, Point, assert_agree, assert_identical, invoke, quadratics

import fedsim

SKEWED = {"rounds": 2, "partition.kind": "quantity", "partition.clients": 6, "data.train_size": 200}
SKEWED |= {"incentive.max_effort": [3, 5], "incentive.reward": 3.1, "server.log_clients": True}


def test_just_above_the_jump_buys_a_clearly_better_model_than_just_below(run):
    below, above = (run({"incentive.reward": r}, "incentive") for r in ("below-jump", "above-jump"))
    assert above.metrics[0]["reward"] / below.metrics[0]["reward"] < 1.001
    assert above.summary["test_accuracy"] > below.summary["test_accuracy"] + 0.2


def test_fractional_efforts_by_round_become_steps_and_the_cohort_is_paid(run):
    rows = ["1,1,0.5,0.5", "1,1,1.25,1.25", "2,1,2,2", "2,1,0.75,0.75"]
    Path("terms.csv").write_text("\n".join(["Round,cost,min_effort,max_effort", *rows]))
    keys = {
        "incentive": {"path": "terms.csv", "reward": [2, 4]},
        "rounds": 3,
        "client.batch_size": 1,
    }
    keys |= {"server.cohorts": [[0, 1], [0, 1], [1]], "server.log_clients": True}
    result = run(QUADRATIC | keys, model=Point(), data=quadratics([1.0, 2.0], sizes=[4, 12]))
    assert [row["clients"]["local_steps"] for row in result.metrics] == [[2, 15], [8, 9], [15]]
    payments = [2 * 1.0625 * 1.75, 4 * 1.0625 * 2.75, 2 * 1.0625 * 1.25]
    assert [row["payment"] for row in result.metrics] == pytest.approx(payments)
    assert result.summary["payment"] == pytest.approx(sum(payments))


def test_whole_epochs_round_the_work_up_and_leave_the_pay(run):
    Path("terms.csv").write_text("cost,min_effort,max_effort\n1,1,1\n1,1.25,1.25")
    keys = {"incentive": {"path": "terms.csv", "reward": 2, "whole_epochs": True}, "rounds": 1}
    keys |= {"client.batch_size": 1, "server.log_clients": True}
    (row,) = run(
        QUADRATIC | keys, model=Point(), data=quadratics([1.0, 2.0], sizes=[4, 12])
    ).metrics
    assert row["clients"]["local_steps"] == [4, 24]
    assert row["payment"] == pytest.approx(2 * 1.1875 * 2.25)


def test_the_command_solves_the_game_that_the_run_plays(run):
    row = run(SKEWED | {"client.batch_size": 1}).metrics[0]
    arguments = ["game", "run-0/scenario.toml", "--json"]
    found = json.loads(invoke(*arguments).stdout)
    steps, epochs = (np.array(row["clients"][key]) for key in ("local_steps", "local_epochs"))
    sizes = steps / epochs
    assert steps == pytest.approx(sizes * found["efforts"], abs=0.5)
    assert row["mean_effort"] == pytest.approx(sizes @ found["efforts"] / 200)


@pytest.mark.parametrize("strategy", ["fedavg", "scaffold", "fedadmm", "isgd"])
def test_redrawn_efforts_train_alike_batched_in_the_loop_and_resumed(strategy, run):
    keys = SKEWED | {"strategy.name": strategy, "incentive.redraw": True}
    batched = run(keys)
    assert batched.metrics[0]["mean_effort"] != batched.metrics[1]["mean_effort"]
    assert_agree(batched.folder, run(keys | {"runtime.backend": "loop"}).folder)
    assert_identical(
        fedsim.resume(run(keys, stop_after=1).folder, quiet=True).folder, batched.folder
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"strategy.name": "fedadmm-insa"}, "do not train for the epochs"),
        ({"incentive.min_effort": 0}, "second equilibrium"),
        ({"incentive.min_effort": 4}, "could fall below"),
        ({"incentive.reward": "above-jum"}, "Did you mean 'above-jump'"),
        ({"incentive.path": "terms.csv"}, "1 rows for 6 clients"),
    ],
)
def test_what_cannot_be_played_is_refused(keys, message, run):
    Path("terms.csv").write_text("cost,min_effort,max_effort\n1,1,2\n")
    with pytest.raises(fedsim.InputError, match=message):
        run(SKEWED | keys)


def test_a_client_column_decides_whose_terms_a_row_holds_in_each_round(run):
    rows = ["2,1,1,7,7", "1,1,1,5,5", "1,0,1,2,2", "2,0,1,3,3"]
    Path("terms.csv").write_text("\n".join(["round,Client,cost,min_effort,max_effort", *rows]))
    keys = QUADRATIC | {"rounds": 2, "incentive.path": "terms.csv", "incentive.reward": 1}
    live = {"model": Point(), "data": quadratics([0.0, 1.0])}
    rounds = run(keys | {"server.log_clients": True}, **live).metrics
    assert [row["clients"]["local_epochs"] for row in rounds] == [[2, 5], [3, 7]]
    Path("terms.csv").write_text("client,cost,min_effort,max_effort\n1,1,1,2\n2,1,1,2\n")
    with pytest.raises(fedsim.InputError, match=r"line 3.* from 0 to 1"):
        run(keys, **live)
