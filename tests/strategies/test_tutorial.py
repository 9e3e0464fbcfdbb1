"""The method of docs/how-to/own-method.md, as a file and as an installed package."""

import os
import re
from pathlib import Path

import pytest
from support import REPOSITORY, assert_identical, cli, on_quadratic

import fedsim

PAGE = (REPOSITORY / "docs/how-to/own-method.md").read_text()
METHOD = re.search(r"```python\n(# my_method.py\n.*?)```", PAGE, re.DOTALL)[1]


@pytest.mark.xdist_group("ray")
@pytest.mark.slow
def test_the_method_is_short_and_keeps_the_contract():
    Path("my_method.py").write_text(METHOD)
    assert METHOD.count("\n") < 40
    finished = cli("check", "my_method.py:FedDyn")
    assert (finished.returncode, finished.stdout.count("passed")) == (0, 9), finished.stdout


def test_the_method_removes_drift_as_its_paper_says(run):
    Path("my_method.py").write_text(METHOD)
    keys = on_quadratic(150, 0.1, curvatures=[1, 2, 3, 4], centres=[0, 1, 2, 3])
    keys |= {"strategy.name": "my_method.py:FedDyn", "strategy.alpha": 1, "client.epochs": 10}
    assert run(keys).model.x.tolist() == pytest.approx([2, 2], abs=1e-6)


def test_an_installed_package_is_found_before_a_built_in_namesake(tmp_path, monkeypatch, run):
    (metadata := tmp_path / "site/my_methods-1.0.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: my-methods\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[fedsim.strategies]\nfeddyn = my_method:FedDyn\n")
    (tmp_path / "site/my_method.py").write_text(METHOD)
    monkeypatch.syspath_prepend(tmp_path / "site")
    keys = {"strategy.name": "feddyn", "rounds": 3}
    stopped = run(keys, stop_after=1)
    assert_identical(fedsim.resume(stopped.folder, quiet=True).folder, run(keys).folder)
    listed = cli("list", "feddyn", env=os.environ | {"PYTHONPATH": "site"})
    assert "alpha = 0.1" in listed.stdout
