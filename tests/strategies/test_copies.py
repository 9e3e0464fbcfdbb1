"""A user's copy of a built-in method can do all that the built-in can."""

import shutil
import sys
from importlib import import_module
from pathlib import Path

import pytest
from support import REPOSITORY

from fedsim.experiments.scenario.sections import STRATEGY
from fedsim.federation.requirements import Requirements


@pytest.fixture
def copies(monkeypatch):
    shutil.copytree(REPOSITORY / "strategies", "my_methods")
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    for name in [name for name in sys.modules if name.startswith("my_methods")]:
        del sys.modules[name]


def test_the_engine_asks_the_same_of_a_copy(copies):
    for built_in in map(STRATEGY.resolve, STRATEGY.names()):
        module = import_module(built_in.__module__.replace("fedsim.strategies", "my_methods"))
        copy = getattr(module, built_in.__name__)
        assert Requirements.of(copy.model_construct()) == Requirements.of(
            built_in.model_construct()
        )
    assert Requirements.of(import_module("my_methods.scaffold").Scaffold()).state_is_mean_over
