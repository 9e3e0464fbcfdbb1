import pytest
import torch
from fedsim.strategies.fedavg import FedAvg
from support import QUADRATIC, Point, own_points, quadratics

import fedsim
from fedsim import Aggregate, Update


@pytest.fixture
def attempt(run):
    """Two rounds of FedAvg with these members replaced, on clients whose optima are 1 and 4."""

    def attempt(keys=None, **members):
        strategy = type("Mine", (FedAvg,), {"__module__": __name__, **members})()
        keys = QUADRATIC | {"client.lr": 1, "rounds": 2} | (keys or {})
        return run(keys, model=Point(), data=quadratics([1.0, 4.0], [2, 1]), strategy=strategy)

    return attempt


def returning(value):
    return lambda *_: value


ROWS = torch.zeros(2, 1)


@pytest.mark.parametrize(
    ("members", "complaint"),
    [
        ({"own_models": True}, "own_models = True, server_rows must declare"),
        ({"own_models": True, "server_rows": returning({"models": torch.zeros(2, 3)})}, "2, 1"),
        ({"shares_model": False}, "needs own_models"),
        ({"server_rows": returning({"age": torch.zeros(3)})}, r"\['age'\].*a row a client"),
        ({"server_state": returning({"count": 0})}, r"\['count'\] must be a tensor"),
        ({"client_state": returning(None)}, "client_state must be a dictionary"),
        ({"client_state": returning({"fedsim.x": ROWS})}, "is the engine's"),
        ({"address": returning({"x": torch.zeros(5)})}, r"address\['x'\].*here 2"),
        ({"broadcast": returning({"x": 0.5})}, r"broadcast\['x'\] must be a tensor"),
        ({"train": returning({"delta": ROWS})}, "must return a fedsim.Update"),
        ({"train": returning(Update({"delta": ROWS}, log={"x": ROWS.repeat(1, 3)}))}, "one number"),
        ({"aggregate": returning(ROWS[0])}, "must return a fedsim.Aggregate"),
        ({"aggregate": returning(Aggregate(ROWS[0], log={"x": ROWS}))}, "one number"),
        ({"aggregate": returning(Aggregate(ROWS[0], keep={"x": 1}))}, "must be a tensor"),
        ({"broadcast": lambda _, server: {"x": server.clients.zero_()}}, "changed server.clients"),
        (
            {
                "client_state": returning({"sum": torch.tensor([0])}),
                "train": returning(Update({"delta": ROWS}, keep={"sum": ROWS + 0.5})),
            },
            "cannot hold",
        ),
    ],
)
def test_a_mistake_is_named(members, complaint, attempt):
    with pytest.raises((fedsim.InputError, fedsim.RunError), match=complaint):
        attempt(**members)


def test_logs_do_not_replace_the_engines_metrics(attempt, caplog):
    def train(self, cohort, z):
        log = dict.fromkeys(["local_steps", "late", "mine"], cohort.sizes * 0 + 7)
        return Update({"delta": cohort.descend(z) - z}, log=log)

    def aggregate(self, server, replies):
        log = dict.fromkeys(["round", "void", "train_loss", "epsilon"], 9)
        return Aggregate(server.model + replies.mean("delta"), log=log)

    keys = {"server.evaluate_every": 0, "server.log_clients": True, "devices.speed": 1}
    result = attempt(keys, train=train, aggregate=aggregate)
    row = result.metrics[0]
    assert (row["round"], row["local_steps"], row["mine"], row["epsilon"]) == (1, 2, 7, 9)
    assert (row["strategy_round"], row["clients"]["strategy_local_steps"]) == (9, [7, 7])
    assert not {"void", "train_loss", "dropped"} & set(row)
    assert result.model.x.item() == pytest.approx(2)
    assert caplog.text.count("'strategy_round'") == 1


def test_changes_in_place_do_not_reach_the_engine(attempt):
    seen = []

    def aggregate(self, server, replies):
        seen.append(server.federation.sizes.tolist())
        for tensor in (server.federation.sizes, replies.sizes, replies.clients, server.clients):
            tensor.zero_()
        models = server.model + torch.tensor([[10.0], [20.0]])
        return Aggregate(server.model + replies.mean("delta"), rows={"models": models})

    rows = returning({"models": ROWS.double()})
    result = attempt(aggregate=aggregate, own_models=True, server_rows=rows)
    assert seen == [[2, 1], [2, 1]]
    assert result.model.x.item() == pytest.approx(2)
    assert own_points(result).flatten().tolist() == pytest.approx([12, 22])


@pytest.mark.parametrize(
    ("keys", "idle"),
    [
        ({"strategy": {"name": "isgd", "degree": 2, "probability": 1}}, "degree probability"),
        ({"strategy": {"name": "isgd", "preconditioner": 2}}, "preconditioner"),
        ({"strategy": {"name": "isgd", "topology": "none", "exact": True}}, "exact"),
        ({"strategy": {"name": "isgd", "topology": "ring", "strength": 0}}, "topology"),
        ({"strategy": {"name": "isgd", "topology": "erdos-renyi", "probability": 1}}, ""),
        ({"strategy": {"name": "langevin-preconditioned", "regularization": 2}}, "regularization"),
        ({"strategy": {"name": "fedadmm-insa", "factor": 1, "balance": 2}}, "balance"),
        ({"privacy": {"noise_multiplier": 0, "delta": 0.1, "buffers": "send"}}, "buffers delta"),
        ({"privacy": {"noise_multiplier": 0, "risk_samples": [1]}}, "risk_samples"),
        ({"server.sampling": "poisson"}, "sampling"),
        ({"adversary": {"kind": "noise", "clients": 0, "scale": 2}}, "scale"),
        ({"record": {"rounds": [1, 2], "clients": [0]}, "server.cohorts": [[0], [1]]}, "rounds"),
    ],
)
def test_options_without_effect_are_mentioned(keys, idle, run, caplog):
    run(QUADRATIC | {"rounds": 2} | keys, model=Point(), data=quadratics([1.0, 2.0]))
    keys = [said.partition(" ")[0] for said in caplog.messages if "has no effect" in said]
    assert sorted(key.partition(".")[2] for key in keys) == idle.split()
