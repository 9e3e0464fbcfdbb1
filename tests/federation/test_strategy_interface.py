import numpy as np
import pytest
import torch
from support import QUADRATIC, Point, quadratics

import fedsim
from fedsim.federation.node.client_states import ClientStates
from fedsim.federation.settings import ServerSettings
from fedsim.training.backends import base


class Median(fedsim.Strategy):
    single_updates = True

    def broadcast(self, server):
        return {"scale": torch.tensor(2.0)}

    def address(self, server):
        return {"shift": 100.0 * server.clients[:, None]}

    def train(self, cohort, z):
        u = cohort.descend(z) * cohort.received["scale"] + cohort.received["shift"]
        z += 1000  # must reach neither the server nor the next chunk
        return fedsim.Update({"u": u})

    def aggregate(self, server, replies):
        each = replies.each("u")
        log = {
            f"from_{client}": u for client, u in zip(replies.clients.tolist(), each, strict=True)
        }
        return fedsim.Aggregate(each.median(dim=0).values, log=log)


@pytest.mark.parametrize("chunk_bytes", [1, 2**20])
def test_payloads_and_single_updates_stay_with_their_clients(chunk_bytes, run, monkeypatch):
    monkeypatch.setitem(base.CHUNK_BYTES, "cpu", chunk_bytes)
    data = quadratics([2.0, 4.0, 6.0, 8.0], sizes=[1, 3, 2, 5])
    keys = QUADRATIC | {"client.lr": 0.5, "server.cohorts": [[3, 0, 1]]}
    result = run(keys, model=Point(), data=data, strategy=Median())
    row = result.metrics[0]
    assert (row["from_0"], row["from_1"], row["from_3"]) == pytest.approx((2, 104, 308))
    assert result.model.x.item() == pytest.approx(104)


def test_a_mistake_in_a_strategy_is_named_and_the_run_can_be_resumed(run):
    class Undeclared(Median):
        def train(self, cohort, z):
            return fedsim.Update({"u": (u := cohort.descend(z))}, keep={"last": u})

    with pytest.raises(fedsim.RunError, match=r"(?s)keep\['last'\].*client_state.*fedsim resume"):
        run(QUADRATIC, model=Point(), data=quadratics([1.0]), strategy=Undeclared())


def test_client_state_is_pending_until_its_reply_is_accepted():
    states, client = ClientStates({"dual": torch.zeros(1)}, np.arange(5), 100), np.array([3])
    for token, accepted, expected in [(7, 0, 0), (8, 8, 8), (9, 8, 8)]:
        states.propose(client, {"dual": torch.full((1, 1), token)})
        states.seal(token)
        states.settle(accepted)
        assert states.gather(client)["dual"].item() == expected


def test_poisson_cohorts_have_binomial_sizes():
    server = ServerSettings(clients_per_round=10, sampling="poisson")
    sizes = [len(server.cohort(0, round, 50)) for round in range(1, 3001)]
    assert np.mean(sizes) == pytest.approx(10, abs=0.2)
    assert np.var(sizes) == pytest.approx(50 * 0.2 * 0.8, rel=0.1)


def test_every_strategy_meets_the_same_start_and_cohorts(run):
    keys = {"rounds": 3, "server.clients_per_round": 3, "server.log_clients": True}
    first, second = (run(keys | {"strategy.name": name}) for name in ("fedavg", "fedadmm"))
    cohorts = [[row["clients"]["id"] for row in result.metrics] for result in (first, second)]
    assert cohorts[0] == cohorts[1]
    assert cohorts[0][0] != cohorts[0][1]
    starts = [(result.folder / "start.safetensors").read_bytes() for result in (first, second)]
    assert starts[0] == starts[1]


def test_evaluation_follows_its_schedule_and_includes_validation(run):
    keys = {"rounds": 5, "server.evaluate_every": 2, "data.validation_fraction": 0.1}
    rows = run(keys).metrics
    for name in ("test_accuracy", "validation_loss"):
        assert [row["round"] for row in rows if name in row] == [2, 4, 5]
