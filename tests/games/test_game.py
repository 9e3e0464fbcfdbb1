import json
from pathlib import Path

import numpy as np
import pytest
import support
from fedsim.games import Game
from fedsim.games.rewards import best_reward_within, least_reward_for
from hypothesis import given
from hypothesis import strategies as st

from fedsim import InputError

CLEAN = "samples,cost,min_effort,max_effort\n100,1.5,1,20\n1200,1.25,0.5,30.5\n40,9,2,25\n"


def invoke(*arguments):
    return support.invoke("game", *arguments)


def answer(*arguments):
    return json.loads(invoke(*arguments, "--json").stdout)


@st.composite
def games(draw):
    """Unequal shares, at times with one client holding nearly all, and some efforts fixed."""
    random, count = np.random.default_rng(draw(st.integers(0, 10**6))), draw(st.integers(1, 7))
    samples = random.integers(1, 100, count) * np.where(
        np.arange(count), 1, draw(st.sampled_from([1, 10**6]))
    )
    least = random.uniform(0.1, 3, count)
    most = least * np.where(random.random(count) < 0.15, 1, random.uniform(1, 30, count))
    return Game(samples, random.uniform(0.5, 3, count), least, most)


REWARDS = st.floats(0, 7)


def payoff(game, efforts, client, deviations, reward):
    """From the definition."""
    others = np.delete(game.shares, client) @ np.delete(efforts, client)
    mean = others + game.shares[client] * deviations
    return reward * mean * deviations - game.cost[client] * deviations**2


def assert_no_one_gains(game, efforts, reward):
    for client, own in enumerate(efforts):
        grid = np.linspace(game.min_effort[client], game.max_effort[client], 500)
        assert grid[0] <= own <= grid[-1]
        staying = payoff(game, efforts, client, own, reward)
        assert payoff(game, efforts, client, grid, reward).max() <= staying + 1e-6


@pytest.mark.parametrize(("column", "mean"), list(enumerate([1, 1.32424, 16.41730, 25.05790])))
def test_the_published_equilibria(column, mean, reference_data):
    published = np.loadtxt(reference_data / "game-1000-equilibria.csv", delimiter=",")[:, column]
    found = answer(reference_data / "game-1000-clients.csv", "--reward", published[0])
    assert found["efforts"] == pytest.approx(published[1:].tolist(), abs=2e-5)
    assert (found["mean_effort"], found["unique"]) == (pytest.approx(mean, abs=2e-5), True)
    assert list(found["thresholds"].values()) == pytest.approx(
        [1.998209, 2.903803, 4.684650], abs=1e-6
    )


def test_the_published_game_of_3000_unequal_clients(reference_data):
    terms = np.loadtxt(reference_data / "game-3000-clients.csv", delimiter=",", skiprows=1)
    game = Game(*terms.T)
    assert game.thresholds == pytest.approx((2.003318, 2.885785, 4.790155), abs=1e-6)
    for reward, *efforts in np.loadtxt(
        reference_data / "game-3000-equilibria.csv", delimiter=","
    ).T:
        # Just below the jump, the authors' best responses had not yet converged.
        assert game.solve(reward).efforts == pytest.approx(
            efforts, abs=0.02 if reward == 2.88 else 6e-6
        )


@given(games(), REWARDS)
def test_no_client_gains_by_any_deviation(game, reward):
    for factor in (reward, *game.thresholds):
        found = game.solve(factor)
        assert_no_one_gains(game, found.efforts, factor)
        assert game.nash_gap(found.efforts, factor) < 1e-6


@given(games(), REWARDS, st.floats(0, 1))
def test_the_potential_and_the_nash_gap_away_from_equilibrium(game, reward, share):
    efforts = game.min_effort + share * (game.max_effort - game.min_effort)
    gains = []
    for client, own in enumerate(efforts):
        moved = np.where(np.arange(len(game)) == client, game.max_effort, efforts)
        grid = np.linspace(game.min_effort[client], game.max_effort[client], 4000)
        changes = payoff(game, efforts, client, grid, reward) - payoff(
            game, efforts, client, own, reward
        )
        change = game.potential(moved, reward) - game.potential(efforts, reward)
        assert change == pytest.approx(game.shares[client] * changes[-1], abs=1e-8)
        gains.append(changes.max())
    assert game.nash_gap(efforts, reward) == pytest.approx(max(0, *gains), abs=1e-3)


@given(games(), REWARDS.filter(lambda reward: reward > 0.01))
def test_best_response_never_lowers_the_potential_and_meets_the_solver(game, reward):
    efforts, trace = game.best_response_dynamics(reward, game.max_effort, sweeps=3000)
    assert np.diff([row["potential"] for row in trace]).min() > -1e-9
    if abs(reward / game.thresholds.jump - 1) > 0.02:
        assert efforts == pytest.approx(game.solve(reward).efforts, abs=1e-7)


@given(games())
def test_effort_never_falls_as_the_reward_rises_between_the_thresholds(game):
    activation, jump, saturation = game.thresholds
    rewards = sorted([*np.linspace(0.999 * activation, 1.001 * saturation, 25), jump])
    efforts = np.array([game.solve(reward).efforts for reward in rewards])
    assert np.diff(efforts, axis=0).min() > -1e-9
    assert efforts[0] == pytest.approx(game.min_effort)
    assert efforts[-1] == pytest.approx(game.max_effort)


@pytest.mark.parametrize("clients", [1, 2, 9])
def test_equal_clients_jump_through_a_whole_interval_of_equilibria(clients):
    game = Game([5] * clients, 1.5, 1, 4)
    jump = 2 * 1.5 * clients / (clients + 1)
    assert game.thresholds.jump == pytest.approx(jump, rel=1e-14)
    assert game.solve(jump).interval == pytest.approx((1, 4))
    assert_no_one_gains(game, np.full(clients, 2.7), jump)
    assert [game.solve(jump * f).mean_effort for f in (1 - 1e-9, 1 + 1e-9)] == pytest.approx([1, 4])


def test_a_game_without_a_jump_says_so():
    Path("c.csv").write_text("samples,cost,min_effort,max_effort\n1,1,1,1.1\n1,5,1,1.1\n")
    found = answer("c.csv", "--reward=jump")
    assert (found["jump_interval"], found["unique"]) == (None, True)
    assert "rises without a jump" in invoke("c.csv").stdout


@given(games(), st.floats(0.05, 0.95))
def test_a_target_is_bought_as_cheaply_and_a_budget_spent_as_well_as_can_be(game, share):
    least, most = (game.shares @ bound for bound in (game.min_effort, game.max_effort))
    target = least + share * (most - least)
    reward = least_reward_for(game, target)
    assert game.solve(reward).mean_effort >= target * (1 - 1e-9)
    assert reward == 0 or game.solve(reward * 0.999).mean_effort < target
    budget = share * game.solve(game.thresholds.saturation * 1.001).payments.sum()
    found = game.solve(best_reward_within(game, budget))
    assert found.payments.sum() <= budget
    for other in map(game.solve, np.linspace(0, 1.1 * game.thresholds.saturation, 20)):
        assert other.payments.sum() > budget or other.mean_effort <= found.mean_effort * 1.01


def test_the_table_flags_who_loses_and_the_picture_is_drawn():
    Path("c.csv").write_text(CLEAN)
    found = answer("c.csv", "--reward=1")
    # At the minimums S = 780/1340, so client 1 would choose 1 * (180/1340) / (2 (1.25 - 0.8955)).
    assert found["efforts"] == [1, 0.5, 2]
    assert found["payments"] == pytest.approx([780 / 1340 * s for s in (1, 0.5, 2)])
    assert found["losing_clients"] == [0, 1, 2]
    result = invoke("c.csv", "--picture=game.png", "--sweeps=3")
    assert "just above the jump" in result.stdout
    assert "potential" in result.stdout
    assert Path("game.png").stat().st_size > 5000
    assert "nothing is overwritten" in invoke("c.csv", "--picture=game.png").stderr


@pytest.mark.parametrize("names", [[0, 1, 2], [1, 2, 10], ["Bern", "Oslo", "Rome[red]"]])
def test_a_client_column_names_the_clients_in_any_order_of_the_rows(names):
    header, *rows = CLEAN.split()
    named = [f"{name},{row}" for name, row in zip(names, rows, strict=True)]
    Path("c.csv").write_text("\n".join([f"Client,{header}", named[2], named[0], named[1]]))
    found = answer("c.csv", "--reward=1")
    assert found["clients"] == found["losing_clients"] == names
    assert found["efforts"] == [1, 0.5, 2]
    assert invoke("c.csv").stdout.splitlines()[-1].split()[0] == str(names[2])
    Path("c.csv").write_text("\n".join([f"client,{header}", *named, named[0]]))
    assert "line 5, column 'client'" in invoke("c.csv").stderr


def test_a_table_from_a_european_spreadsheet_gives_the_same_game():
    Path("a.csv").write_text(CLEAN)
    text = (
        CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200").replace("min_e", "Min E")
    )
    Path("b.csv").write_text("Klienten;;;\n\n" + text, encoding="utf-16", newline="\r\n")
    assert answer("a.csv") == answer("b.csv")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1.25", "-1", "line 3, column 'cost': '-1' must be a number above zero"),
        ("1.25", "", "line 3, column 'cost'"),
        ("1.25", "much", "line 3, column 'cost': 'much' is not a finite number"),
        ("9,2,", "9,0,", "line 4, column 'min_effort': '0' must be a number above zero; with a"),
        (",25", ",1", "line 4, column 'max_effort': '1' must be at least min_effort"),
        ("cost", "costs", "no column 'cost'"),
    ],
)
def test_a_bad_value_is_named_by_line_and_column(old, new, message):
    Path("c.csv").write_text(CLEAN.replace(old, new))
    result = invoke("c.csv")
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


def test_a_minimum_of_zero_is_refused_with_the_reason():
    with pytest.raises(InputError, match="second equilibrium"):
        Game([1, 1], 1, 0, 5)
