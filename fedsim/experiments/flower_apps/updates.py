"""Keeping the updates that a Flower app's clients sent, for `fedsim attack`."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch
from flwr.app import ArrayRecord, Message
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from fedsim.core.options import Options
from fedsim.core.storage.atomic import write_atomically
from fedsim.core.storage.tensor_files import save_tensors
from fedsim.experiments.flower_apps.rounds import examples_in

_DESCRIPTION = """\
# For `fedsim attack`. Only the app knows what the comments stand for, so fill those in.
before = "before.safetensors"
after = "after.safetensors"
{samples}
# input_shape = [3, 32, 32]
# classes = 10

[model]
# name = "net.py:Net"

[client]
# epochs = 1
# batch_size = 32
# lr = 0.1
"""


class RecordedUpdates(Options):
    rounds: list[PositiveInt] | None = None
    """Left out: each client's first participation."""
    clients: list[NonNegativeInt] | None = None
    """Left out: all."""


@dataclass
class UpdateKeeper:
    chosen: RecordedUpdates
    folder: Path
    kept: set[int] = field(default_factory=set)
    """The clients of which it has an update."""

    def keep(self, round: int, client: int, message: Message, reply: Message) -> None:
        """Only a reply that holds one model in plain arrays is an update; a masked one is not."""
        rounds, clients = self.chosen.rounds, self.chosen.clients
        is_due = client not in self.kept if rounds is None else round in rounds
        if not is_due or (clients is not None and client not in clients):
            return
        before, after = _model_in(message), _model_in(reply)
        if not before or before.keys() != after.keys():
            return
        folder = self.folder / f"round-{round}-client-{client}"
        folder.mkdir(parents=True, exist_ok=True)
        save_tensors(folder / "before.safetensors", before)
        save_tensors(folder / "after.safetensors", after)
        count = examples_in(reply)
        samples = "# samples = 32" if count is None else f"samples = {count:.0f}"
        write_atomically(folder / "update.toml", _DESCRIPTION.format(samples=samples))
        self.kept.add(client)


def tensors_of(arrays: ArrayRecord | None) -> dict[str, Tensor]:
    with suppress(TypeError):  # an app may send bytes of its own, or arrays of text
        return {name: torch.tensor(array.numpy()) for name, array in (arrays or {}).items()}
    return {}


def _model_in(message: Message) -> dict[str, Tensor]:
    records = [record for record in message.content.array_records.values() if len(record)]
    return tensors_of(records[0]) if len(records) == 1 else {}
