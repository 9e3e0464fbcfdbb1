"""Stages: what happens around a strategy on a node, whichever strategy it is."""

from dataclasses import dataclass, field

from torch import Tensor

from fedsim.core.randomness import Integers
from fedsim.federation.messages import Report
from fedsim.training.local_training import LocalTraining
from fedsim.training.objective import Terms


@dataclass(frozen=True)
class Descent:
    """One call of `Cohort.descend`."""

    training: LocalTraining
    start: Tensor
    """`[clients, P]`."""
    terms: Terms
    tolerance: Tensor | None


@dataclass(frozen=True)
class Outgoing:
    """All that a chunk of clients is about to send, with a row for each. The default is nothing."""

    model: Tensor
    """What the server sent, `[P]`."""
    state: dict[str, Tensor]
    """The clients' rows of what the stages declared. They stay on the clients."""
    weights: Integers
    """Each client's weight in the means."""
    send: dict[str, Tensor] = field(default_factory=dict)
    log: dict[str, Tensor] = field(default_factory=dict)
    """The strategy's own numbers."""
    work: dict[str, Tensor] = field(default_factory=dict)
    """The engine's: the counts of work, and the training loss."""
    floats: Tensor | None = None
    """The float buffers after training."""
    integers: Tensor | None = None
    attachments: dict[str, Tensor] = field(default_factory=dict)
    """From stages, such as recorded updates. These have no rows."""
    compressed: dict[str, int] = field(default_factory=dict)
    """A client's bytes, for the entries of `send` that travel in fewer than they take."""


class Stage:
    def client_state(self, start: Tensor) -> dict[str, Tensor]:
        """Stored with the strategy's own, under names that start with "fedsim."."""
        return {}

    def after_descent(self, descent: Descent, result: Tensor) -> Tensor:
        """What the strategy gets in place of `result`, `[clients, P]`, which may be changed.

        This comes before the strategy updates its state, so client and server stay consistent.
        """
        return result

    def before_gradient(self) -> None:
        """Called when the strategy asks for a gradient outside local training."""

    def before_sending(self, training: LocalTraining, outgoing: Outgoing) -> Outgoing:
        """What is sent in place of `outgoing`, whose dictionaries may be changed."""
        return outgoing

    def before_replying(self, report: Report) -> Report:
        return report
