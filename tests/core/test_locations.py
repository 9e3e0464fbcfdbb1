import importlib
from pathlib import Path

import pytest

from fedsim.core.locations import is_users_file


@pytest.mark.parametrize(
    "name", ["fedsim.core", "fedsim.attacks", "fedsim.games", "fedsim.strategies", "json", "torch"]
)
def test_no_file_of_fedsim_or_a_library_is_the_users(name):
    assert not is_users_file(Path(importlib.import_module(name).__file__))


def test_a_users_folder_may_have_the_name_of_a_plugin_package(tmp_path):
    assert is_users_file(tmp_path / "strategies" / "mine.py")
