"""A checkpoint: the server's and all clients' state after one round, in one file."""

from dataclasses import dataclass
from pathlib import Path

import torch

from fedsim.federation.client_states import Snapshot
from fedsim.federation.server_state import ServerState
from fedsim.runs.tensor_files import load_tensors, save_tensors
from fedsim.tensor_groups import flatten, group
from fedsim.training.layout import Buffers


@dataclass(frozen=True)
class Checkpoint:
    server: ServerState
    clients: Snapshot

    def save(self, path: Path) -> None:
        server = self.server
        tensors = {"round": torch.tensor(server.round), "model": server.model}
        tensors |= flatten(buffers=server.buffers._asdict(), server=server.strategy)
        save_tensors(path, tensors | self.clients.to_tensors())

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        tensors = load_tensors(path, "Delete it, and the run will replay from round 1.")
        buffers = Buffers(**group(tensors, "buffers"))
        server = ServerState(
            int(tensors["round"]), tensors["model"], buffers, group(tensors, "server")
        )
        return cls(server, Snapshot.from_tensors(tensors))
