"""In a module of its own, so that Flower's actors keep the data between messages."""

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from workloads import LEARNING_RATE, WORKLOADS, batches, share
from zoo import network

app = ClientApp()


@app.train()
def train(message, context):
    config = message.content["config"]
    workload = WORKLOADS[config["workload"]]
    model = network(workload.model)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    data = share(config["folder"], workload, context.node_config["partition-id"])
    for inputs, labels in batches(*data, workload.batch_size):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": len(data[0])})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)
