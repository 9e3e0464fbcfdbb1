"""Nodes that outlive the server, so that it can finish a round that it began before a crash."""

from abc import abstractmethod
from typing import NamedTuple

from fedsim.federation.messages import Scores
from fedsim.federation.server.nodes import Nodes


class Receipts(NamedTuple):
    """What the nodes themselves note of a call of `train`, by client."""

    commit_tokens: dict[int, int]
    scores: dict[int, Scores]


class DeviceNodes(Nodes):
    are_devices = True

    @abstractmethod
    def revoked(self) -> set[int]:
        """The clients that have left the federation for good."""

    @abstractmethod
    def receipts(self) -> Receipts:
        """Those of the last call of `train`."""

    @abstractmethod
    def take_up(self, receipts: Receipts) -> None:
        """Go on as if the call of `train` that gave these had just returned."""
