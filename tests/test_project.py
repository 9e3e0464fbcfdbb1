"""The project as a whole: what is installed, and which way its imports point."""

import ast
import inspect
import json
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib.metadata import entry_points
from pathlib import Path

import pytest
from support import REPOSITORY

import fedsim

PLUGINS = ["attacks", "games", "strategies"]
FOLDERS = {"fedsim": "fedsim", **{name: f"fedsim/{name}" for name in (*PLUGINS, "scenarios")}}
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index", "--quiet"]


def imports(folder):
    for path in (REPOSITORY / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((str(path.relative_to(REPOSITORY)), alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                # `from fedsim import limits` names a module, and `from fedsim import run` none.
                inner = [f"fedsim.{a.name}" for a in node.names if a.name not in fedsim.__all__]
                for module in inner if node.module == "fedsim" else [node.module]:
                    yield str(path.relative_to(REPOSITORY)), module


@pytest.mark.parametrize("folder", ["fedsim", *PLUGINS])
def test_nothing_imports_a_plugin_folder(folder):
    forbidden = tuple(f"{prefix}{name}" for name in PLUGINS for prefix in ("", "fedsim."))
    assert [pair for pair in imports(folder) if pair[1].startswith(forbidden)] == []


# A module imports only from its own package and from lines above its own.
LAYERS = """
locations notices randomness training_process tasks tensor_groups flower_internals
errors user_files
limits options user_code
storage
tables
data
pictures selection training
federation models
compression controls node privacy recording
server fleet
runtimes
flower
scenario
runs flower_apps
sweeps deploy
api contract experimental reports
cli
__init__ __main__
"""


def test_imports_point_one_way():
    height = {name: n for n, line in enumerate(LAYERS.splitlines()) for name in line.split()}
    for file, module in imports("fedsim"):
        own = Path(file).parts[1].removesuffix(".py")
        if module.startswith("fedsim.") and (other := module.split(".")[1]) != own:
            assert height[other] < height[own], f"{file} imports {module}"


def test_ray_and_flowers_private_names_are_each_kept_in_their_place():
    public = ("flwr.app", "flwr.clientapp", "flwr.serverapp")
    for file, module in (pair for folder in FOLDERS for pair in imports(folder)):
        package = module.partition(".")[0]
        assert package != "ray" or file.startswith("fedsim/runtimes/ray_")
        assert package != "flwr" or module in public or file.startswith("fedsim/flower_internals/")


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


def test_no_strategy_holds_a_training_loop_a_message_or_a_mask():
    for entry in entry_points(group="fedsim.strategies"):
        source = inspect.getsource(inspect.getmodule(entry.load()))
        assert not [n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.For | ast.While)]
        assert not re.search(r"flwr|Message|mask|padd|backward", source)
