from functools import partial
from types import MethodType, SimpleNamespace

from fedsim.core.references import contents, walk


def test_a_cycle_ends_at_the_object_that_was_met_before():
    inner = []
    outer = [inner]
    inner.append(outer)
    assert [visit.repeats for visit in walk([outer], contents)] == [None, None, 0]


def test_constants_that_python_shares_are_no_repeats():
    pair = (1, "a")
    assert all(visit.repeats is None for visit in walk([[pair, pair, 1]], contents))


def test_an_object_at_the_limit_is_still_entered_by_a_shorter_way():
    shared = ["found"]
    assert "found" not in [visit.value for visit in walk([[[shared]]], contents, depth=2)]
    assert "found" in [visit.value for visit in walk([[shared, [shared]]], contents, depth=2)]


def test_items_attributes_and_bound_arguments_are_followed():
    holder = SimpleNamespace(name="found")
    root = {"key": [partial(print, end=MethodType(print, holder))]}
    assert "found" in [visit.value for visit in walk([root], contents)]
