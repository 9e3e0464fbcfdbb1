"""The Flower `ClientApp`: turns messages into calls on a node."""

from collections.abc import Callable

from flwr.app import ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedsim.federation.messages import (
    Assignment,
    Broadcast,
    ClientRows,
    CommitTokens,
    from_record,
    protocol_content,
    protocol_texts,
    scores_to_record,
    to_record,
)
from fedsim.federation.node.client_states import Snapshot
from fedsim.federation.node.node import Node


def build_client_app(node_for: Callable[[Context], Node]) -> ClientApp:
    app = ClientApp()

    @app.query("roster")
    def roster(message: Message, context: Context) -> Message:
        clients, sizes, description = node_for(context).roster()
        content = RecordDict(
            {
                "roster": to_record({"clients": clients, "sizes": sizes}),
                "node": ConfigRecord({"training": description}),
            }
        )
        return Message(content, reply_to=message)

    @app.query("restore")
    def restore(message: Message, context: Context) -> Message:
        tensors = from_record(message.content, "snapshot") if message.content else None
        node_for(context).states.restore(Snapshot.from_tensors(tensors) if tensors else None)
        return Message(RecordDict(), reply_to=message)

    @app.query("snapshot")
    def snapshot(message: Message, context: Context) -> Message:
        states = node_for(context).states
        states.settle(CommitTokens.from_content(message.content).accepted)
        record = to_record(states.snapshot().to_tensors())
        return Message(RecordDict({"snapshot": record}), reply_to=message)

    @app.query("protocol")
    def protocol(message: Message, context: Context) -> Message:
        answers = node_for(context).answer(protocol_texts(message.content))
        return Message(protocol_content(answers), reply_to=message)

    @app.train()
    def train(message: Message, context: Context) -> Message:
        return Message(_train(node_for(context), message.content), reply_to=message)

    @app.evaluate()
    def evaluate(message: Message, context: Context) -> Message:
        scores = _evaluate(node_for(context), message.content)
        return Message(RecordDict({"scores": scores}), reply_to=message)

    @app.evaluate("clients")
    def evaluate_clients(message: Message, context: Context) -> Message:
        return _rows_of_clients(Node.score_clients, node_for(context), message)

    @app.query("models")
    def client_models(message: Message, context: Context) -> Message:
        return _rows_of_clients(Node.client_models, node_for(context), message)

    @app.train("and_evaluate")
    def train_and_evaluate(message: Message, context: Context) -> Message:
        content = _train(node_for(context), message.content)
        content["scores"] = _evaluate(node_for(context), message.content)
        return Message(content, reply_to=message)

    return app


def _train(node: Node, content: RecordDict) -> RecordDict:
    tokens = CommitTokens.from_content(content)
    node.states.settle(tokens.accepted)
    broadcast = Broadcast.from_content(content, node.trainer.device)
    reply = node.train(broadcast, Assignment.from_content(content)).to_content()
    node.states.seal(tokens.this)
    reply["tokens"] = tokens.to_record()
    return reply


def _rows_of_clients(
    find: Callable[[Node, Broadcast, Assignment], ClientRows], node: Node, message: Message
) -> Message:
    content = message.content
    broadcast = Broadcast.from_content(content, node.trainer.device)
    with node.states.as_if_accepted(CommitTokens.from_content(content).accepted):
        rows = find(node, broadcast, Assignment.from_content(content))
    return Message(RecordDict({"scores": to_record(rows)}), reply_to=message)


def _evaluate(node: Node, content: RecordDict) -> MetricRecord:
    return scores_to_record(node.score(Broadcast.from_content(content, node.trainer.device)))
