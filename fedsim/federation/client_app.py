"""The Flower `ClientApp`: turns messages into calls on a node."""

from collections.abc import Callable
from typing import Any

from flwr.app import ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedsim.federation.client_states import Snapshot
from fedsim.federation.messages import Assignment, Broadcast, from_record, to_record
from fedsim.federation.node import Node


def build_client_app(node_for: Callable[[Context], Node]) -> ClientApp:
    app = ClientApp()

    @app.query("roster")
    def roster(message: Message, context: Context) -> Message:
        node = node_for(context)
        data = node.trainer.data
        content = RecordDict(
            {
                "roster": to_record({"clients": data.clients, "sizes": data.sizes}),
                "node": ConfigRecord({"training": node.description}),
            }
        )
        return Message(content, reply_to=message)

    @app.query("restore")
    def restore(message: Message, context: Context) -> Message:
        snapshot = Snapshot.from_tensors(from_record(message.content, "snapshot"))
        node_for(context).states.restore(snapshot)
        return Message(RecordDict(), reply_to=message)

    @app.query("snapshot")
    def snapshot(message: Message, context: Context) -> Message:
        states = node_for(context).states
        config: Any = message.content["config"]
        states.settle(config["accepted"])
        record = to_record(states.snapshot().to_tensors())
        return Message(RecordDict({"snapshot": record}), reply_to=message)

    @app.train()
    def train(message: Message, context: Context) -> Message:
        node = node_for(context)
        broadcast = Broadcast.from_content(message.content, node.trainer.device)
        report = node.train(broadcast, Assignment.from_content(message.content))
        return Message(report.to_content(), reply_to=message)

    @app.evaluate()
    def evaluate(message: Message, context: Context) -> Message:
        node = node_for(context)
        totals = node.score(Broadcast.from_content(message.content, node.trainer.device))
        return Message(RecordDict({"totals": MetricRecord({**totals})}), reply_to=message)

    return app
