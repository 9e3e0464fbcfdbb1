"""Small Flower apps whose results are known."""

from pathlib import Path

PROJECT = """
[tool.flwr.app.components]
serverapp = "app.code:server"
clientapp = "app.code:client"
[tool.flwr.app.config]
num-server-rounds = 2
broken = -1
[tool.flwr.federations]
default = "here"
here.options.num-supernodes = 3
"""
# Client i has i + 1 examples and adds i, so a round adds (0 + 2 + 6) / 6.
CLIENT = """
import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
client, server = ClientApp(), ServerApp()

@client.train()
def train(message, context):
    i = context.node_config["partition-id"]
    assert context.run_config["broken"] not in (i, 99), "no data here"
    (x,) = message.content["arrays"].to_numpy_ndarrays()
    metrics = MetricRecord({"loss": 3.0 * i, "num-examples": i + 1})
    content = RecordDict({"arrays": ArrayRecord([x + i]), "metrics": metrics})
    return Message(content, reply_to=message)

@client.evaluate()
def evaluate(message, context):
    (x,) = message.content["arrays"].to_numpy_ndarrays()
    metrics = MetricRecord({"eval_acc": float(x[0]) / 10, "loss": 7.0, "num-examples": 1})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
"""
STRATEGY = """
@server.main()
def main(grid, context):
    FedAvg().start(grid, ArrayRecord([np.zeros(1)]), context.run_config["num-server-rounds"])
"""
OWN_LOOP = """
@server.main()
def main(grid, context):
    content = RecordDict({"arrays": ArrayRecord([np.zeros(1)])})
    for _ in range(2):
        grid.send_and_receive([Message(content, node, "train") for node in grid.get_node_ids()])
"""
OLDER_API = """
import numpy as np
from flwr.client import ClientApp, NumPyClient
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg

class Client(NumPyClient):
    def __init__(self, i): self.i = i
    def fit(self, x, config): return [x[0] + self.i], self.i + 1, {"loss": 3.0 * self.i}
    def evaluate(self, x, config): return 7.0, 1, {"accuracy": float(x[0][0]) / 10}

def components(context):
    start = ndarrays_to_parameters([np.zeros(1)])
    strategy = FedAvg(initial_parameters=start, min_available_clients=3, min_fit_clients=3)
    return ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=2))

client = ClientApp(lambda context: Client(context.node_config["partition-id"]).to_client())
server = ServerApp(server_fn=components)
"""


def write_app(code=CLIENT + STRATEGY):
    Path("folder/app").mkdir(parents=True)
    Path("folder/pyproject.toml").write_text(PROJECT)
    Path("folder/app/code.py").write_text(code)
    return "folder"
