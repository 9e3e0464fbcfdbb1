from pathlib import Path

import pytest
from support import invoke

from fedsim.experiments import contract
from fedsim.experiments.scenario.sections import STRATEGY
from fedsim.runtimes.ray.cluster import connected
from fedsim.training.local_training import LocalTraining

SECTIONS = [{"name": name} for name in STRATEGY.names()]
SECTIONS += [
    {"name": "isgd", "topology": "ring", "exact": True, "noise": 0.01, "link_loss": 0.2},
    {"name": "flwr:FedAdam"},
    {"name": "flwr:FedMedian"},
]
WITHOUT_RAY = [check for check in contract.CHECKS if check is not contract.local_equals_ray]
# Most get there in far fewer rounds than the contract allows, and are held to that.
ROUNDS = {"fedadam": 150, "fedyogi": 150, "langevin-ensemble": 300, "flwr:FedAdam": 150}
ROUNDS["fedasync"] = 300
# The quick tier checks a method without state, and one with state on both sides.
SLOW = {*ROUNDS, "fednova", "feddyn", "fedsam", "moon", "fedper", "fedavg-finetune", "ifca"}
SLOW |= {"median", "krum", "geometric-median", "centred-clipping", "power-of-choice"}
SLOW |= {"fedprox", "fedavgm", "fedadmm", "fedadmm-in", "easgd", "langevin-nonreversible", "fedbn"}
SLOW |= {"centralized", "local-only", "langevin-preconditioned", "ffa-lora"}
SLOW |= {"fedrep", "flwr:FedMedian", "ditto", "fedbuff", "fedadmm-cohort", "isgd", "scaffold"}


@pytest.mark.parametrize(
    "section",
    [pytest.param(s, marks=pytest.mark.slow if s["name"] in SLOW else ()) for s in SECTIONS],
    ids=lambda section: section["name"],
)
def test_every_strategy_keeps_the_contract(section, tmp_path, monkeypatch):
    monkeypatch.setattr(contract, "CHECKS", WITHOUT_RAY)
    monkeypatch.setattr(contract, "_ROUNDS_TO_OPTIMUM", ROUNDS.get(section["name"], 40))
    results = list(contract.run_checks(contract.Harness(section, tmp_path)))
    assert len(results) == 8
    assert [result for result in results if result.outcome != "passed"] == []


@pytest.mark.xdist_group("ray")
@pytest.mark.slow
def test_strategies_keep_it_on_ray(tmp_path, monkeypatch):
    monkeypatch.setattr(contract, "CHECKS", [contract.local_equals_ray])
    with connected(None, 2):
        for number, section in enumerate(SECTIONS):
            (result,) = contract.run_checks(contract.Harness(section, tmp_path / str(number)))
            assert result.outcome == "passed", (section, result)


FAULTY = """
import fedsim
from fedsim.strategies.fedavg import FedAvg

calls = []

class Forgetful(FedAvg):
    def check(self, federation):
        if federation.sizes.min() == 0:
            raise fedsim.InputError("Every client needs data.")
        calls.clear()
        return {}

    def aggregate(self, server, replies):
        calls.append(None)
        return fedsim.Aggregate(server.model + replies.mean("delta") / len(calls) ** 2)
"""


@pytest.mark.slow
def test_the_command_finds_a_strategys_faults(monkeypatch):
    monkeypatch.setattr(contract, "CHECKS", WITHOUT_RAY)
    Path("faulty.py").write_text(FAULTY)
    result = invoke("check", "faulty.py:Forgetful")
    assert result.exit_code == 1
    for line in (
        "failed   finds a known optimum",
        "passed   loop equals batched",
        "failed   resume equals unbroken",
        "refused  copes with tiny clients\n         Every client needs data.",
    ):
        assert line in result.stdout


def test_a_method_that_mixes_its_clients_rows_fails_without_ray(monkeypatch):
    monkeypatch.setattr(contract, "CHECKS", [contract.loop_equals_batched])
    Path("mixed.py").write_text(
        "import fedsim\nfrom fedsim.strategies.fedavg import FedAvg\n"
        "class Mixed(FedAvg):\n    def train(self, cohort, z):\n"
        "        delta = cohort.descend(z) - z\n"
        "        return fedsim.Update({'delta': 0.1 * delta / delta.norm()})"
    )
    assert "must depend on that client alone" in " ".join(
        invoke("check", "mixed.py:Mixed").stdout.split()
    )


DITTO = """
import fedsim
from fedsim.strategies.fedavg import FedAvg

class Ditto(FedAvg):
    shared_first: bool = True

    def client_state(self, start):
        return {"own": start}

    def train(self, cohort, z):
        calls = {"shared": (z,), "own": (cohort.state["own"], fedsim.Pull(z, 0.1))}
        order = sorted(calls, reverse=self.shared_first)
        ends = {name: cohort.descend(*calls[name]) for name in order}
        return fedsim.Update({"delta": ends["shared"] - z}, {"own": ends["own"]})
"""


@pytest.mark.parametrize(
    ("shared_first", "buffers_carry_over", "complaint"),
    [(True, False, ""), (False, False, "shared model first"), (True, True, "more than one")],
)
def test_it_notices_buffers_from_another_descent(
    shared_first, buffers_carry_over, complaint, tmp_path, monkeypatch
):
    monkeypatch.setattr(contract, "CHECKS", [contract.sends_the_buffers_of_the_shared_model])
    if buffers_carry_over:
        descend = LocalTraining.descend

        def carrying_over(training, *arguments):
            training._sent_buffers, training.has_trained_shared = training.buffers, False
            return descend(training, *arguments)

        monkeypatch.setattr(LocalTraining, "descend", carrying_over)
    Path("ditto.py").write_text(DITTO)
    section = {"name": "ditto.py:Ditto", "shared_first": shared_first}
    (result,) = contract.run_checks(contract.Harness(section, tmp_path))
    assert result.outcome == ("failed" if complaint else "passed")
    assert complaint in result.detail
