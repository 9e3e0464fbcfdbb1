from pathlib import Path

import pytest
from support import QUADRATIC, Point, assert_agree, assert_identical, on_quadratic, quadratics

import fedsim

SKEWED = {"rounds": 3, "partition.kind": "dirichlet", "server.clients_per_round": 6}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"name": "fedavg"}, {"name": "flwr:FedAvg"}),
        ({"name": "fedprox", "mu": 2}, {"name": "flwr:FedProx", "proximal_mu": 2}),
        ({"name": "fedavgm"}, {"name": "flwr:FedAvgM", "server_momentum": 0.9}),
    ],
)
def test_our_methods_equal_flowers(ours, theirs, run):
    assert_agree(*(run(SKEWED | {"strategy": section}).folder for section in (ours, theirs)), 1e-6)


@pytest.mark.parametrize(
    ("section", "expected"),
    [
        ({"name": "flwr:FedMedian"}, 4),
        ({"name": "flwr:FedTrimmedAvg", "beta": 0.15}, 5),
        ({"name": "flwr:Krum", "num_malicious_nodes": 1}, 3),
    ],
)
def test_robust_rules_give_their_textbook_values(section, expected, run):
    data = quadratics([0.0, 2.0, 3.0, 4.0, 6.5, 9.5, 1000.0])
    keys = QUADRATIC | {"client.lr": 1, "strategy": section}
    assert run(keys, model=Point(), data=data).model.x.item() == pytest.approx(expected)


@pytest.mark.slow
def test_krum_and_bulyan_withstand_sign_flipping_and_fedavg_does_not(run):
    assert run(scenario="robust").summary["test_accuracy"] > 0.85
    bulyan = {
        "strategy.name": "flwr:Bulyan",
        "partition.clients": 11,
        "model.name": "linear",
        "rounds": 8,
    }
    assert run(bulyan, "robust").summary["test_accuracy"] > 0.8
    with pytest.raises(fedsim.RunError, match=r"diverged.*the Byzantine clients"):
        run({"strategy.name": "fedavg"}, "robust")


OWN = """
import threading
import numpy as np
from flwr.app import Array, ArrayRecord, MetricRecord
from flwr.serverapp.strategy import FedAvg
from flwr.server.strategy import FedAvg as Older

class Smoothed(FedAvg):
    def __init__(self, window=2, **options):
        super().__init__(**options)
        self.window, self.history = window, []

    def aggregate_train(self, server_round, replies):
        arrays, _ = super().aggregate_train(server_round, replies)
        self.history = [*self.history, arrays][-self.window:]
        for name in arrays:
            self.last = {name: (np.float32(1), arrays[name].numpy())}
        mean = {n: Array(np.mean([h[n].numpy() for h in self.history], 0)) for n in arrays}
        return ArrayRecord(mean), MetricRecord({"remembered": len(self.history)})

class Locking(FedAvg):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()
"""


def test_a_users_flower_strategy_keeps_its_state_across_a_resume(run):
    Path("own.py").write_text(OWN)
    keys = {"strategy.name": "own.py:Smoothed", "strategy.window": 3, "rounds": 4}
    unbroken = run(keys)
    assert [row["remembered"] for row in unbroken.metrics] == [1, 2, 3, 3]
    assert_identical(
        fedsim.resume(run(keys, stop_after=2).folder, quiet=True).folder, unbroken.folder
    )


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"name": "flwr:Crum"}, "Did you mean 'flwr:Krum'"),
        ({"name": "flwr:Krum", "num_malicious": 1}, "Did you mean 'num_malicious_nodes'"),
        ({"name": "flwr:Krum", "fraction_train": 0.5}, "server.clients_per_round"),
        ({"name": "flwr:Bulyan", "num_malicious_nodes": 2}, "trial round of 10 clients"),
        ({"name": "flwr:QFedAvg", "client_learning_rate": 0.1}, "train_loss"),
        ({"name": "own.py:Locking"}, "'lock' cannot be checkpointed"),
        ({"name": "own.py:Older"}, "older flwr.server.strategy"),
    ],
)
def test_what_cannot_work_is_refused_before_training(section, message, run):
    Path("own.py").write_text(OWN)
    with pytest.raises(fedsim.InputError, match=message):
        run({"strategy": section}, out="run")
    assert not Path("run").exists()


def test_a_cohort_of_one_does_not_wait_for_more_nodes(run):
    result = run(on_quadratic(1, 0.5, 1) | {"strategy.name": "flwr:FedAvg"})
    assert result.model.x.tolist() == [0.5, 0.5]
