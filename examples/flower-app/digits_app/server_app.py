from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from digits_app import task

app = ServerApp()


@app.main()
def main(grid, context):
    config, net = context.run_config, task.Net()

    def evaluate(server_round, arrays):
        net.load_state_dict(arrays.to_torch_state_dict())
        return MetricRecord(task.evaluate(net))

    strategy = FedAvg(fraction_train=config["fraction-train"], fraction_evaluate=0)
    start = ArrayRecord(net.state_dict())
    strategy.start(grid, start, config["num-server-rounds"], evaluate_fn=evaluate)
