from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from digits_app import task

app = ClientApp()


@app.train()
def train(message, context):
    node, config, net = context.node_config, context.run_config, task.Net()
    net.load_state_dict(message.content["arrays"].to_torch_state_dict())
    loader = task.load_partition(node["partition-id"], node["num-partitions"], config["batch-size"])
    loss = task.train(net, loader, config["local-epochs"], config["learning-rate"])
    metrics = MetricRecord({"train_loss": loss, "num-examples": len(loader.dataset)})
    content = RecordDict({"arrays": ArrayRecord(net.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)
