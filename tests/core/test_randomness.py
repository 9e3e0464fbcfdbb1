import random

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fedsim.core.randomness import _mix, choose, hashed, seed_generator, seed_global_generators


def test_the_mixer_gives_the_published_first_output_of_splitmix64():
    assert int(_mix(np.zeros(1, np.uint64))[0]) == 0xE220A8397B1DCDAF


def test_a_draw_does_not_depend_on_what_else_is_drawn():
    assert hashed(3, "a", 1, np.arange(10))[7] == hashed(3, "a", 1, 7)[0]
    assert len({int(hashed(*key)[0]) for key in [(0, "a", 1), (1, "a", 0), (0, "b", 1)]}) == 3


@given(st.integers(1, 400), st.data())
def test_a_choice_is_distinct_sorted_and_in_range(population, data):
    count = data.draw(st.integers(0, population))
    chosen = choose(count, population, 0, "test", 5).tolist()
    assert len(chosen) == count
    assert chosen == sorted(set(chosen) & set(range(population)))


def test_everyone_is_chosen_equally_often():
    for count in (3, 20):
        chosen = np.concatenate([choose(count, 40, 1, "test", round) for round in range(2000)])
        assert stats.chisquare(np.bincount(chosen)).pvalue > 0.001


def test_a_run_leaves_the_callers_generators_alone(run):
    def draws():
        return torch.rand(1).item(), random.random(), np.random.rand()

    def seed():
        torch.manual_seed(1), random.seed(1), np.random.seed(1)

    seed()
    expected = draws()
    seed()
    run({"rounds": 1, "runtime.backend": "loop"})
    assert draws() == expected


def test_a_wide_seed_fills_the_mersenne_twister_with_splitmix64():
    state, words = 2**63 + 5, []
    for _ in range(624):
        state = bits = (state + 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits = (bits ^ bits >> shift) * factor % 2**64
        words.append((bits ^ bits >> 31) >> 32)
    twister = random.Random()
    twister.setstate((3, (*words, 624), None))
    drawn = torch.rand(700, generator=seed_generator(torch.Generator(), 2**63 + 5))
    assert drawn.tolist() == [twister.getrandbits(32) % 2**24 / 2**24 for _ in range(700)]


def test_seeds_that_share_32_bits_give_other_draws():
    def draws(seed):
        seed_global_generators(seed, torch.device("cpu"))
        return np.array([torch.rand(1).item(), np.random.rand()])

    assert (draws(7) != draws(7 + 2**32)).tolist() == [True, True]
