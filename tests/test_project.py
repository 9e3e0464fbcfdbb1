"""The project as a whole: what is installed, and which way its imports point."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from support import REPOSITORY

import fedsim

PLUGINS = ["attacks", "games", "strategies"]
FOLDERS = {"fedsim": "fedsim", **{name: f"fedsim/{name}" for name in (*PLUGINS, "scenarios")}}
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index", "--quiet"]


def test_every_public_name_can_be_imported():
    assert [getattr(fedsim, name).__name__ for name in fedsim.__all__] == fedsim.__all__


@pytest.fixture
def source(tmp_path):
    """A repository with the working tree's files, and none of its build products."""
    ignored = shutil.ignore_patterns("__pycache__")
    for folder in FOLDERS:
        shutil.copytree(REPOSITORY / folder, tmp_path / "source" / folder, ignore=ignored)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(REPOSITORY / name, tmp_path / "source")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "source"]):
        subprocess.run(["git", *command], cwd=tmp_path / "source", check=True, capture_output=True)
    return tmp_path / "source"


def demo_accuracy_after_installing(target):
    """Install into a new environment that borrows this one's libraries, but not its fedsim."""
    venv.create("env")
    (site,) = Path("env").glob("lib/*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_paths()["purelib"])
    install = ["env/bin/python", "-m", "pip", "install", "--ignore-installed", *OFFLINE, target]
    subprocess.run(install, check=True)
    where = ["env/bin/python", "-c", "import fedsim.strategies as s; print(s.__file__)"]
    assert str(site) in subprocess.check_output(where, text=True)
    Path("strategies.py").write_text("raise SystemExit('a file of the user was imported')")
    subprocess.run(["env/bin/fedsim", "run", "--out", "run"], check=True)
    return json.loads(Path("run/summary.json").read_text())["test_accuracy"]


def test_a_wheel_holds_every_file_and_runs_the_demo(source):
    expected = {
        f"{installed}/{path.relative_to(source / folder)}"
        for folder, installed in FOLDERS.items()
        for path in (source / folder).rglob("*.*")
    }
    subprocess.run([sys.executable, "-m", "pip", "wheel", *OFFLINE, source], check=True)
    (wheel,) = Path().glob("fedsim_lab-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if name.startswith("fedsim/")} == expected
    assert demo_accuracy_after_installing(wheel) > 0.9


@pytest.mark.slow
def test_an_install_from_git_runs_the_demo(source):
    assert demo_accuracy_after_installing(f"git+{source.as_uri()}") > 0.9
