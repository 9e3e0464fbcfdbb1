"""Privacy and recording beside methods that keep, poll, choose or do not wait."""

import pytest
import torch
from federations import DATA, FULL, network
from fedsim.strategies.fedavg import FedAvg
from torch import nn

from fedsim import InputError, Update

ON_CLIENT = {"privacy.noise_at": "client", "privacy.noise_multiplier": 1}
AT_SERVER = ON_CLIENT | {"privacy.noise_at": "server"}
RECORD = {"record.rounds": [1]}


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("power-of-choice", ON_CLIENT, "polls its clients"),
        ("power-of-choice", AT_SERVER, "polls its clients"),
        ("geometric-median", AT_SERVER, "reads single updates"),
        ("fedbuff", AT_SERVER, "reads single updates"),
        ("fednova", AT_SERVER, "sends direction"),
        ("ifca", ON_CLIENT, "reads its clients' losses"),
        ("ditto", ON_CLIENT, "more than once"),
        ("fedavg", AT_SERVER | {"adversary.kind": "ipm"}, "noise at the server"),
        ("fedavg", RECORD | {"adversary.kind": "ipm"}, r"\[record\]"),
        ("fedasync", {"adversary.kind": "alie"}, "a round has one update"),
        ("fedper", RECORD, "could replay"),
        ("fedsam", RECORD, "could replay"),
        ("moon", RECORD, "could replay"),
        ("fedbuff", {"incentive.reward": "saturation"}, "asynchronous rounds have none"),
        ("fedbuff", {"record.clients": [0]}, "List the rounds"),
    ],
)
def test_an_unsound_pair_is_refused_before_the_run(name, keys, message, run, tmp_path):
    with pytest.raises(InputError, match=message):
        run(FULL | keys | {"strategy.name": name}, model=network(), data=DATA, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("keys", [ON_CLIENT, AT_SERVER])
def test_a_kept_head_costs_no_privacy_and_its_metrics_are_disclosed(keys, run):
    keys = FULL | keys | {"partition.test_fraction": 0.3, "data.test_fraction": 0.1}
    kept, plain = (
        run(keys | {"strategy.name": n}, model=network(), data=DATA) for n in ("fedper", "fedavg")
    )
    assert kept.summary["epsilon"] == plain.summary["epsilon"]
    assert "the metrics on clients' data" in kept.summary["privacy"]["uncovered"]
    assert torch.equal(kept.model[2].weight, network()[2].weight)


def test_asynchronous_clients_are_charged_as_they_really_train(run):
    keys = {"strategy.name": "fedasync", "rounds": 6, "server.clients_per_round": 2}
    keys |= {"privacy.noise_at": "client", "privacy.epsilon": 4, "record.rounds": [1]}
    keys |= {"privacy.clip_norm": 0.01}
    result = run(keys)
    assert 0 < result.summary["epsilon"] <= 4
    assert len(list((result.folder / "updates").iterdir())) == 2


@pytest.mark.parametrize("way", ["rule", "loss", "loop", "buffers"])
def test_what_a_strategys_function_saw_does_not_pass_the_noise(way, run):
    class Smuggler(FedAvg):
        def train(self, cohort, z):
            seen, buffers = [], cohort.buffers

            def noting(value):
                seen.append(None)
                return value

            u = {
                "rule": lambda: cohort.descend(z, rule=lambda step: noting(step.gradient())),
                "loss": lambda: cohort.descend(z, loss=lambda batch: noting(batch.forward().loss)),
                "loop": lambda: cohort.train(z, lambda module, loader, row: noting(loader)),
                "buffers": lambda: cohort.descend(z, buffers=buffers),
            }[way]()
            return Update(
                {"delta": u - z}, log={"seen": len(seen) + (buffers - cohort.buffers).norm(dim=1)}
            )

    keys = FULL | ON_CLIENT | {"data.test_fraction": 0.1, "privacy.clip_norm": 0.01}
    result = run(keys, model=network(nn.BatchNorm1d(4)), data=DATA, strategy=Smuggler())
    assert [row["seen"] for row in result.metrics] == [0, 0]
