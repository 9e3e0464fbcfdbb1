"""A Flower `Grid` over the SuperLink, for nodes that are trusted to answer."""

from collections.abc import Callable, Iterator

from flwr.app import Message

from fedsim.federation.flower.simulated_grid import SimulatedGrid
from fedsim.runtimes.superlink.link import SuperLink

_WATCHING_SECONDS = 0.5


class LinkGrid(SimulatedGrid):
    def __init__(self, link: SuperLink, watch: Callable[[], None]) -> None:
        """`watch` is called while replies are awaited, and may raise to end that."""
        super().__init__((at.node for at in link.state.presence().values()), copies_messages=False)
        self._mailbox, self._watch = link.mailbox, watch

    def deliver(self, messages: list[Message]) -> Iterator[Message]:
        unsent, sent = messages, dict[int, Message]()
        while unsent or sent:
            unsent = [message for message in unsent if not self._send(message, sent)]
            self._watch()
            for node, reply in self._mailbox.collect(_WATCHING_SECONDS).items():
                if reply.has_error():
                    yield Message(reply.error, reply_to=sent.pop(node))
                else:
                    yield Message(reply.content, reply_to=sent.pop(node))

    def _send(self, message: Message, sent: dict[int, Message]) -> bool:
        """A node takes one message at a time."""
        if (node := message.metadata.dst_node_id) in sent:
            return False
        self._mailbox.send(node, message.metadata.message_type, message.content)
        sent[node] = message
        return True
