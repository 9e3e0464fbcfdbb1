import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

import fedsim

RUNTIMES = [
    {"kind": "local"},
    pytest.param(
        {"kind": "ray", "workers": 2}, marks=[pytest.mark.xdist_group("ray"), pytest.mark.slow]
    ),
]


def consuming_mod(message, context, call_next):
    """Takes a key out of the shared configuration, as Flower's SecAgg+ mod does."""
    message.content["config"].pop("server-round")
    return call_next(message, context)


def client_app():
    app = ClientApp()

    @app.train(mods=[consuming_mod])
    def train(message, context):
        partition = context.node_config["partition-id"]
        if partition == context.node_config["num-partitions"] - 1:
            raise ValueError("the last node is broken")
        visits = context.state.setdefault("visits", MetricRecord({"count": 0}))
        visits["count"] += 1
        (x,) = message.content["arrays"].to_numpy_ndarrays()
        step = context.run_config["step"] * partition * visits["count"]
        metrics = MetricRecord({"num-examples": partition + 1})
        content = RecordDict({"arrays": ArrayRecord([x + step]), "metrics": metrics})
        return Message(content, reply_to=message)

    return app


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_an_unmodified_app_runs_with_state_mods_and_failures(runtime):
    server = ServerApp()

    @server.main()
    def main(grid, context):
        result = FedAvg(fraction_evaluate=0).start(grid, ArrayRecord([np.zeros(1)]), num_rounds=3)
        context.state["model"] = result.arrays
        content = RecordDict({"config": ConfigRecord({"server-round": 4})})
        ids = grid.push_messages(Message(content, node, "train") for node in (5, 999))
        errors = [(reply.error.code, reply.error.reason) for reply in grid.pull_messages(ids)]
        assert [code for code, _ in errors] == [2, 5]
        assert "the last node is broken" in errors[0][1]
        assert grid.send_and_receive(messages=[], timeout=1) == []

    context = fedsim.run_flower(
        server, client_app(), nodes=4, run_config={"step": 3}, runtime=runtime
    )
    # Each round adds 3 * visits * (0 * 1 + 1 * 2 + 2 * 3) / 6.
    assert context.state["model"].to_numpy_ndarrays()[0] == pytest.approx(4 * (1 + 2 + 3))


def test_apps_in_the_wrong_order_are_refused():
    with pytest.raises(fedsim.InputError, match="ServerApp and then a ClientApp"):
        fedsim.run_flower(ClientApp(), ServerApp(), nodes=2)
