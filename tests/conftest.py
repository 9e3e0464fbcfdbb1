import gc
import itertools
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import fedsim

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Tests run side by side on small tensors, where threads only get in each other's way.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
# Ray lowers the priority of its workers, which then starve beside other tests.
os.environ.setdefault("RAY_worker_niceness", "0")
gc.set_threshold(20_000)


@pytest.fixture(autouse=True, scope="module")
def libraries_out_of_the_collectors_way():
    """Every full collection would search all that the tests so far have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def settings_out_of_the_home_folder(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    os.environ["FLWR_HOME"] = str(tmp_path_factory.mktemp("flower"))


@pytest.fixture(scope="session")
def compiled_kernels(tmp_path_factory, worker_id):
    """One folder for all workers, whose own folders lie side by side."""
    own = tmp_path_factory.getbasetemp()
    folder = (own if worker_id == "master" else own.parent) / "kernels"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, tmp_path_factory, compiled_kernels, monkeypatch):
    """Each test has an empty cache but for the kernels, or each process would compile them."""
    monkeypatch.chdir(tmp_path)
    cache = tmp_path_factory.mktemp("cache")
    (cache / "kernels").symlink_to(compiled_kernels)
    monkeypatch.setenv("FEDSIM_CACHE", str(cache))


@pytest.fixture(autouse=True)
def pictures_only_where_wanted(request, monkeypatch):
    """Drawing them takes longer than most of the tests' runs."""
    if not request.node.get_closest_marker("pictures"):
        for name in ("draw_curves", "draw_fit", "draw_paths"):
            monkeypatch.setattr(f"fedsim.experiments.runs.result.{name}", lambda *_: None)


@pytest.fixture(autouse=True)
def no_gpu_where_marked(request, monkeypatch):
    if request.node.get_closest_marker("cpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def run(tmp_path):
    """`fedsim.run` into a fresh folder, with dotted keys over the defaults."""
    numbers = itertools.count()

    def run(overrides=None, scenario=None, **arguments):
        out = arguments.pop("out", tmp_path / f"run-{next(numbers)}")
        return fedsim.run(scenario or {}, overrides=overrides, out=out, quiet=True, **arguments)

    return run


@pytest.fixture
def reference_data():
    if "FEDSIM_TEST_DATA" not in os.environ:
        pytest.skip(
            "set FEDSIM_TEST_DATA to the folder of reference data (see docs/how-to/contributing.md)"
        )
    return Path(os.environ["FEDSIM_TEST_DATA"])


@pytest.fixture
def fashion_mnist():
    folder = Path("/usr/share/datasets/fashion-mnist")
    if not folder.is_dir():
        pytest.skip("install Debian's dataset-fashion-mnist")
    return folder
