"""Real Ray processes throughout."""

import itertools
import json
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from hub_models import save_tiny
from support import (
    COMMAND,
    assert_agree,
    assert_identical,
    cli,
    invoke,
    sets,
    wait_for_rounds,
    write_reviews,
)

import fedsim
from fedsim.data.lazy import survey
from fedsim.runtimes.ray.cluster import connected, loopback_settings
from fedsim.runtimes.ray.cluster import survey as survey_cluster
from fedsim.runtimes.ray.placement import Cluster, Placement, RayMachine
from fedsim.runtimes.shipping import pack

pytestmark = pytest.mark.xdist_group("ray")

KEYS = {"rounds": 4, "server.clients_per_round": 8, "server.log_clients": True}
RAY = {"runtime.kind": "ray", "runtime.workers": 2}

# Three files of a user's. The strategy can kill its actor once, and notes where it runs.
FILES = {
    "layers.py": """
from torch import nn

class Block(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs.flatten(1)).tanh()
""",
    "net.py": """
from torch import nn
from layers import Block

def net():
    return nn.Sequential(Block(64, 16), nn.BatchNorm1d(16), nn.Linear(16, 10)).double()

def loss(outputs, targets):
    return nn.functional.cross_entropy(outputs, targets, label_smoothing=0.1)
""",
    "method.py": """
import os, pathlib, signal, sys
from fedsim.strategies.fedadmm_insa import FedADMMInSa

class Fragile(FedADMMInSa):
    notes: str
    die_in_round: int = 0
    die_once: bool = True

    def train(self, cohort, z):
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            node = sys.modules["ray"].get_runtime_context().get_node_id()
            pathlib.Path(self.notes, "node-" + node).touch()
        died = pathlib.Path(self.notes, "died")
        if cohort.round == self.die_in_round and cohort.clients[0] % 2:
            if not (self.die_once and died.exists()):
                died.touch()
                os.kill(os.getpid(), signal.SIGKILL)
        return super().train(cohort, z)
""",
}


@pytest.fixture
def own_code(tmp_path):
    Path("code").mkdir()
    for name, text in FILES.items():
        Path("code", name).write_text(text)
    return KEYS | {
        "model.name": "code/net.py:net",
        "model.loss": "code/net.py:loss",
        "strategy.name": "code/method.py:Fragile",
        "strategy.notes": str(tmp_path),
    }


@contextmanager
def cluster_of(cpus, tmp_path):
    (home := tmp_path / "home").mkdir()
    with loopback_settings(home):
        from ray.cluster_utils import Cluster

        cluster = Cluster(True, head_node_args={"num_cpus": cpus[0], "include_dashboard": False})
        try:
            for count in cpus[1:]:
                cluster.add_node(num_cpus=count)
            cluster.wait_for_nodes()
            yield cluster
        finally:
            cluster.shutdown()


@pytest.fixture
def two_nodes(tmp_path):
    with cluster_of([1, 1], tmp_path) as cluster:
        yield cluster


@pytest.fixture
def one_ray():
    """For a test with several runs, each of which would start and stop its own."""
    with connected(None, 2):
        yield


def test_the_loop_vmap_and_ray_with_one_and_two_workers_agree(one_ray, run):
    oracle = run(KEYS | {"runtime.backend": "loop"}, "demo")
    ways = [{"runtime.backend": "vmap"}, {}, RAY | {"runtime.workers": 1}, RAY]
    for way in ways:
        result = run(KEYS | way, "demo")
        assert_agree(result.folder, oracle.folder)
        for row, expected in zip(result.metrics, oracle.metrics, strict=True):
            for name in ("id", "local_steps", "penalty"):
                assert row["clients"][name] == expected["clients"][name]


@pytest.mark.slow
def test_dp_sgd_draws_the_same_batches_and_noise_on_ray(one_ray, run):
    keys = {"rounds": 2, "privacy.unit": "sample", "privacy.noise_multiplier": 1}
    keys |= {"privacy.noise_seed": 0}
    keys["model.activation"] = "tanh"
    assert_agree(run(keys | RAY).folder, run(keys).folder)


@pytest.mark.slow
def test_a_random_dataset_too_large_to_send_is_opened_by_each_worker(one_ray, run, monkeypatch):
    monkeypatch.setattr(survey, "MOST_VALUES_IN_MEMORY", 1000)
    monkeypatch.setattr(survey, "_LOADED_ELSEWHERE_FROM_BYTES", 0)
    keys = {"rounds": 2, "data.train_size": 60, "data.test_size": 10, "client.optimizer": "sgd"}
    keys |= {"partition.clients": 3}
    assert_agree(run(keys | RAY, "segmentation").folder, run(keys, "segmentation").folder)


@pytest.mark.slow
def test_lora_trains_on_ray_as_it_does_locally(one_ray, run):
    write_reviews(Path("reviews.csv"), 20)
    keys = {"data.path": "reviews.csv", "data.length": 8, "data.train_size": None, "rounds": 2}
    keys |= {"model.name": save_tiny("gpt2", resid_pdrop=0.2), "client.optimizer": "sgd"}
    keys |= {"partition.clients": 4, "server.clients_per_round": 3, "client.lr": 1}
    assert_agree(run(keys | RAY, "lora-imdb").folder, run(keys, "lora-imdb").folder)


def test_an_array_that_is_mapped_from_a_file_is_not_sent():
    np.save("large.npy", values := np.arange(10**6).reshape(1000, -1))
    packed = pack(np.load("large.npy", mmap_mode="r"))
    assert len(packed) < 1000
    assert (pickle.loads(packed) == values).all()


@pytest.mark.slow
def test_a_dead_actor_is_replaced_and_the_result_is_unchanged(own_code, one_ray, run, caplog):
    unbroken = run(own_code | RAY, "demo")
    stopped = run(own_code | RAY | {"strategy.die_in_round": 4}, "demo", stop_after=2)
    result = fedsim.resume(stopped.folder, quiet=True)
    assert "died. Replacing it, and going back to round 2" in caplog.text
    assert_identical(result.folder, unbroken.folder)


@pytest.mark.slow
def test_an_actor_that_keeps_dying_fails_the_run(own_code, run):
    keys = own_code | RAY | {"strategy.die_in_round": 2, "strategy.die_once": False}
    with pytest.raises(fedsim.RunError, match="3 times without getting past round 1"):
        run(keys, "demo")


@pytest.mark.slow
def test_two_nodes_run_code_whose_files_they_do_not_have(own_code, two_nodes, run, tmp_path):
    local = run(own_code, "demo")
    # The data function takes the files away once the driver has read them.
    Path("code/source.py").write_text(
        "import pathlib, shutil, torch\n"
        "from sklearn.datasets import load_digits\n"
        "def digits():\n"
        "    shutil.rmtree(pathlib.Path(__file__).parent)\n"
        "    pixels, labels = load_digits(return_X_y=True)\n"
        "    return torch.tensor(pixels / 16).reshape(-1, 1, 8, 8), labels\n"
    )
    keys = {"data.name": "code/source.py:digits", "data.standardize": True}
    keys |= RAY | {"runtime.address": two_nodes.address}
    finished = cli("run", "--out", "cluster", *sets(own_code | keys))
    assert finished.returncode == 0, finished.stderr
    assert len(list(tmp_path.glob("node-*"))) == 2
    assert_agree("cluster", local.folder, 1e-9)


@pytest.mark.slow
def test_a_sweep_spreads_its_runs_over_a_cluster(own_code, two_nodes, run, tmp_path):
    keys = own_code | RAY | {"runtime.address": two_nodes.address}
    grid = ["--over=client.lr=0.05,0.1", "--over=partition.clients=20,9999", "--out=out"]
    result = invoke("sweep", "demo", *sets(keys), *grid)
    assert "2 of the 4 runs failed" in result.stderr
    assert len(list(tmp_path.glob("node-*"))) == 2
    alone = run(own_code | {"client.lr": 0.1}, "demo")
    assert_identical("out/client.lr=0.1,partition.clients=20,seed=0", alone.folder)


@pytest.mark.slow
def test_a_run_outlives_one_of_three_nodes(own_code, run, tmp_path):
    with cluster_of([1, 1, 1], tmp_path) as cluster:
        victims = [next(iter(cluster.worker_nodes))]

        def kill(row):
            if row["round"] == 2 and victims:
                cluster.remove_node(victims.pop(), allow_graceful=False)

        keys = {"runtime.kind": "ray", "runtime.address": cluster.address}
        result = run(own_code | keys, "demo", callback=kill)
    assert len(list(tmp_path.glob("node-*"))) == 3
    assert_agree(result.folder, run(own_code, "demo").folder, 1e-9)


LIBRARY_USER = """
from fedsim.strategies.fedavg import FedAvg

class Borrowing(FedAvg):
    def train(self, cohort, z):
        from lent import scale
        return super().train(cohort, scale() * z)
"""


@pytest.mark.slow
def test_a_head_without_cpus_waits_for_a_node_that_gets_the_libraries_on_pythonpath(
    run, tmp_path, monkeypatch
):
    Path("libraries/lent").mkdir(parents=True)
    Path("libraries/lent/scale.txt").write_text("1")
    Path("libraries/lent/__init__.py").write_text(
        "scale = lambda: int(open(__file__.replace('__init__.py', 'scale.txt')).read())"
    )
    Path("method.py").write_text(LIBRARY_USER)
    keys = {"rounds": 2, "strategy.name": "method.py:Borrowing", "runtime.kind": "ray"}
    with cluster_of([0], tmp_path) as cluster:
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "libraries"), prepend=os.pathsep)
        command = [*COMMAND, "run", "--out=out", *sets(keys | {"runtime.address": cluster.address})]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            assert any("Waiting for Ray" in line for line in process.stderr)
            shutil.rmtree("libraries")  # as on a machine with a disk of its own
            cluster.add_node(num_cpus=1)
            assert "round 2/2" in process.stderr.read()


def test_an_autoscalers_node_types_are_counted(one_ray):
    import ray
    from ray.core.generated.autoscaler_pb2 import ClusterConfig

    group = {"name": "gpu", "resources": {"CPU": 8, "GPU": 1}, "max_count": 3}
    config = ClusterConfig(node_group_configs=[group]).SerializeToString()
    ray._private.worker.global_worker.gcs_client.report_cluster_config(config)
    assert survey_cluster().startable == [RayMachine(8, 1)] * 3


@pytest.mark.slow
def test_a_worker_that_rays_memory_monitor_kills_counts_as_lost(run, monkeypatch, caplog):
    import ray

    get, calls = ray.get, itertools.count()

    def get_or_fail(references, **options):
        if not isinstance(references, list) and next(calls) == 8:
            raise ray.exceptions.OutOfMemoryError("killed by the memory monitor")
        return get(references, **options)

    monkeypatch.setattr(ray, "get", get_or_fail)
    result = run(KEYS | RAY, "demo")
    assert "ran out of memory. Replacing it" in caplog.text
    assert_agree(result.folder, run(KEYS, "demo").folder)


def test_ray_client_is_refused_with_the_way_that_works(run):
    with pytest.raises(fedsim.InputError, match=r'does not work through Ray Client.*"auto"'):
        run(RAY | {"runtime.address": "ray://127.0.0.1:10001"})


def test_more_workers_than_the_cluster_has_cpus_are_refused():
    with pytest.raises(fedsim.InputError, match="the cluster has 2"):
        Cluster([RayMachine(1)] * 2).plan(3, clients=100, use_gpus=True)


@pytest.mark.slow
def test_ctrl_c_stops_a_ray_run_that_then_resumes_locally(run):
    keys = KEYS | {"rounds": 10_000}
    command = [*COMMAND, "run", "--out", "run", *sets(keys | RAY)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        wait_for_rounds(process, "run", 2)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        errors = process.communicate(timeout=60)[1]
    assert (process.returncode, "Traceback" in errors) == (130, False)
    last = json.loads(Path("run/summary.json").read_text())["rounds"] + 1
    fedsim.resume("run", overrides={"runtime.kind": "local"}, stop_after=last, quiet=True)
    assert_agree("run", run(keys, "demo", stop_after=last).folder)


def test_an_address_where_nothing_listens_is_refused_at_once(run):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(fedsim.InputError, match="no Ray cluster answers"):
            run(RAY | {"runtime.address": address})


@pytest.mark.slow
def test_a_record_that_all_nodes_get_is_shipped_once():
    import numpy as np
    import ray
    from flwr.app import Message, RecordDict

    from fedsim.federation.flower.internals import begin_run
    from fedsim.federation.messages import to_record
    from fedsim.runtimes.ray import grid

    begin_run(1)
    model = to_record({"model": np.arange(100_000.0)})
    messages = [
        Message(RecordDict({"all": model, "own": to_record({"id": np.array([n])})}), n, "train")
        for n in (2, 3, 4)
    ]
    with connected(None, 1):
        shared = grid._shared_records(messages)
        assert [ray.get(ref).count_bytes() // 8000 for ref in shared.values()] == [100]
        for message in messages:
            assert len(ray.cloudpickle.dumps(grid._without(message, shared))) < 5000
            assert "all" in message.content


@pytest.mark.parametrize(
    ("cluster", "workers", "plan"),
    [
        (Cluster([RayMachine(8)]), None, Placement(8, 1, 0)),
        (Cluster([RayMachine(8)]), 2, Placement(2, 4, 0)),
        (Cluster([RayMachine(8), RayMachine(3)]), 3, Placement(3, 3, 0)),
        (Cluster([RayMachine(16, 2)]), None, Placement(2, 8, 1)),
        (Cluster([RayMachine(16, 2)]), 3, Placement(3, 5, 0.5)),
        (Cluster([RayMachine(64), RayMachine(4, 1)]), None, Placement(1, 4, 1)),
        (Cluster([RayMachine(2, 4), RayMachine(32, 1)]), 4, Placement(4, 1, 0.5)),
        (Cluster([RayMachine(6, 1)]), 6, Placement(6, 1, 0.1666)),
        (Cluster([RayMachine(0)]), 3, Placement(3, 1, 0)),
        (Cluster([RayMachine(0)], [RayMachine(4)] * 50), None, Placement(4, 1, 0)),
        (Cluster([RayMachine(0)], [RayMachine(4)] * 50), 6, Placement(6, 1, 0)),
        (Cluster([RayMachine(2)], [RayMachine(8, 1)] * 50), None, Placement(1, 8, 1)),
    ],
)
def test_workers_share_the_clusters_resources(cluster, workers, plan):
    assert cluster.plan(workers, clients=100, use_gpus=True) == plan


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
@pytest.mark.slow
def test_workers_follow_the_cpu_allocation_not_the_hosts_count():
    one_cpu = {min(os.sched_getaffinity(0))}
    arguments = sets({"rounds": 1, "runtime.kind": "ray"})
    finished = cli("run", *arguments, preexec_fn=lambda: os.sched_setaffinity(0, one_cpu))
    assert "ray, 1 worker on" in finished.stderr


@pytest.mark.slow
def test_the_local_runtime_needs_no_ray():
    program = (
        "import sys; sys.modules['ray'] = None; import fedsim\n"
        "print(fedsim.run({'rounds': 1}).summary['status'])\n"
        "fedsim.run({'runtime': {'kind': 'ray'}})"
    )
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert finished.stdout == "completed\n"
    assert "Ray is not installed" in finished.stderr
