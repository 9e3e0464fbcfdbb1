"""What the server and the nodes say to each other, and how it is put into Flower's records."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from numpy.typing import NDArray
from torch import Tensor

from fedsim.core.randomness import Integers
from fedsim.core.tensor_groups import flatten, group
from fedsim.training.layout import Buffers

_BLOB, _RAW = "safetensors", "raw"
_LARGEST_IN_BLOB = 2**20

ROSTER = "query.roster"
RESTORE = "query.restore"
SNAPSHOT = "query.snapshot"
PROTOCOL = "query.protocol"
TRAIN = "train"
TRAIN_AND_EVALUATE = "train.and_evaluate"
EVALUATE = "evaluate"
EVALUATE_CLIENTS = "evaluate.clients"
CLIENT_MODELS = "query.models"

# In a device's roster: what it has to say of its data.
NOTICES = "notices"
# Tensors whose names start so are the engine's, and no strategy's.
ENGINE_PREFIX = "fedsim."
# In an evaluation, the model that the server holds for a client.
OWN_MODEL = "fedsim.model"

CLIENT_SECONDS = "client_seconds"
COUNTS_OF_WORK = ("local_epochs", "local_steps", "gradient_evaluations", "criterion_evaluations")
SUMMED = (*COUNTS_OF_WORK, "bytes_down", "bytes_up")
# Kinds of attachment: a recorded update, and the samples behind it.
UPDATE, TRUTH = "update", "truth"


def counts_of_work(
    steps: Integers, steps_per_epoch: Integers, step_examples: Integers, full_examples: Integers
) -> dict[str, Tensor]:
    counts = steps / steps_per_epoch, steps, step_examples + full_examples, full_examples
    named = zip(COUNTS_OF_WORK, counts, strict=True)
    return {name: torch.from_numpy(np.asarray(values, np.float64)) for name, values in named}


def to_record(values: dict[str, Any]) -> ArrayRecord:
    """Small arrays share a blob, because Flower spends 0.2 ms on each array of a record.

    A large one goes as it is, because the blob would copy it twice more.
    """
    arrays = {
        name: np.asarray(v.detach().cpu() if isinstance(v, Tensor) else v, order="C")
        for name, v in values.items()
        if v is not None
    }
    large = {
        name: Array(array.dtype.str, array.shape, _RAW, array.tobytes())
        for name, array in arrays.items()
        if array.nbytes > _LARGEST_IN_BLOB
    }
    blob = safetensors.numpy.save({n: array for n, array in arrays.items() if n not in large})
    return ArrayRecord({_BLOB: Array("uint8", (len(blob),), _BLOB, blob), **large})


def from_record(content: RecordDict, name: str) -> dict[str, Tensor]:
    record = content.array_records[name]
    arrays = safetensors.numpy.load(record[_BLOB].data) | {
        key: np.frombuffer(array.data, array.dtype).reshape(array.shape).copy()
        for key, array in record.items()
        if key != _BLOB
    }
    # Sorted, because the blob's own order differs from one process to the next.
    return {key: torch.from_numpy(arrays[key]) for key in sorted(arrays)}


def protocol_content(texts: dict[int, bytes]) -> RecordDict:
    arrays = {str(client): np.frombuffer(text, np.uint8) for client, text in texts.items()}
    return RecordDict({"protocol": to_record(arrays)})


def protocol_texts(content: RecordDict) -> dict[int, bytes]:
    return {int(c): text.numpy().tobytes() for c, text in from_record(content, "protocol").items()}


@dataclass(frozen=True)
class Broadcast:
    """The part of a message that every node gets alike, so that a grid can ship it once."""

    parameters: Tensor
    buffers: Buffers
    extras: dict[str, Tensor]

    def without(self, parameters: bool, floats: bool, integers: bool) -> "Broadcast":
        """With these of the model's vectors empty, since the clients would not read them."""
        unread = zip((parameters, floats, integers), (self.parameters, *self.buffers), strict=True)
        sent, *buffers = (values[:0] if is_unread else values for is_unread, values in unread)
        return Broadcast(sent, Buffers(*buffers), self.extras)

    def filled(self, parameters: Tensor, buffers: Buffers) -> "Broadcast":
        """With these values in place of what `without` took out."""
        pairs = zip((self.parameters, *self.buffers), (parameters, *buffers), strict=True)
        model, *rest = (sent if len(sent) else other.to(sent.device) for sent, other in pairs)
        return Broadcast(model, Buffers(*rest), self.extras)

    def to_record(self) -> ArrayRecord:
        model = {"parameters": self.parameters, **self.buffers._asdict()}
        return to_record(model | flatten(extra=self.extras))

    @classmethod
    def from_content(cls, content: RecordDict, device: torch.device) -> "Broadcast":
        values = {k: v.to(device) for k, v in from_record(content, "broadcast").items()}
        buffers = Buffers(values["floats"], values["integers"])
        return cls(values["parameters"], buffers, group(values, "extra"))


@dataclass(frozen=True)
class Assignment:
    """One node's part in a round."""

    round: int
    lr: float
    clients: Integers
    epochs: NDArray[np.float64]
    addressed: dict[str, Tensor]
    own_floats: Tensor | None = None
    """The float buffers of clients that have models of their own."""
    timing: Tensor | None = None
    is_poll: bool = False
    """Whether the clients answer the strategy's poll, and do not train."""
    quorum: int = 1
    """A stage may need more updates than `server.quorum`. It is not sent."""

    def select(self, rows: Integers) -> "Assignment":
        index = torch.from_numpy(rows)
        addressed = {name: values.index_select(0, index) for name, values in self.addressed.items()}
        floats, timing = (t if t is None else t[index] for t in (self.own_floats, self.timing))
        own = self.clients[rows], self.epochs[rows], addressed, floats, timing
        return Assignment(self.round, self.lr, *own, self.is_poll, self.quorum)

    def to_content(self, broadcast: ArrayRecord) -> RecordDict:
        own = {"clients": self.clients, "epochs": self.epochs, **flatten(own=self.addressed)}
        own |= {"floats": self.own_floats, "timing": self.timing}
        config = ConfigRecord({"round": self.round, "lr": self.lr, "poll": self.is_poll})
        return RecordDict({"broadcast": broadcast, "own": to_record(own), "config": config})

    @classmethod
    def from_content(cls, content: RecordDict) -> "Assignment":
        config: Any = content["config"]
        own = from_record(content, "own")
        clients, epochs = own["clients"].numpy(), own["epochs"].numpy()
        rest = group(own, "own"), own.get("floats"), own.get("timing"), config["poll"]
        return cls(config["round"], config["lr"], clients, epochs, *rest)


class CommitTokens(NamedTuple):
    """A node holds the state that results from an assignment under its commit token."""

    this: int
    accepted: int
    """That of the node's last reply which the server accepted; 0 before any."""

    def to_record(self) -> ConfigRecord:
        return ConfigRecord(self._asdict())

    @classmethod
    def from_content(cls, content: RecordDict) -> "CommitTokens":
        record: Any = content["tokens"]
        return cls(int(record["this"]), int(record["accepted"]))


Scores = dict[str, dict[str, float]]
"""For each split of a node's samples, the totals of `Task.score`."""


def scores_to_record(scores: Scores) -> MetricRecord:
    flat = {f"{split}/{n}": value for split, sums in scores.items() for n, value in sums.items()}
    return MetricRecord({**flat})


def scores_from_content(content: RecordDict) -> Scores:
    scores: Scores = {}
    record: Any = content.metric_records["scores"]
    for key, value in record.items():
        split, _, name = key.partition("/")
        scores.setdefault(split, {})[name] = float(value)
    return scores


ClientRows = dict[str, Tensor]
"""`clients`, and tensors with a row for each: such as "SPLIT/NAME" for totals of `Task.score`."""


def joined_rows(parts: list[ClientRows]) -> ClientRows:
    """In the order of the clients. Those without samples in a split have zeros."""
    if not (parts := [part for part in parts if part]):
        return {}
    order = torch.cat([part["clients"] for part in parts]).argsort()
    zeros = [torch.zeros(len(part["clients"]), dtype=torch.float64) for part in parts]
    return {
        name: torch.cat([part.get(name, z) for part, z in zip(parts, zeros, strict=True)])[order]
        for name in sorted({name for part in parts for name in part})
    }


@dataclass(frozen=True)
class Report:
    """A node's answer to an assignment."""

    clients: Integers
    """The clients that trained; the arrays, `work` and `logs` have a row for each."""
    sizes: Integers
    accepted: NDArray[np.bool_]
    late: NDArray[np.bool_]
    """Whether a client passed the simulated deadline."""
    work: dict[str, Tensor]
    """The engine's figures: counts of work, bytes, the training loss and simulated seconds."""
    logs: dict[str, Tensor]
    """The strategy's."""
    means: dict[str, Tensor]
    """What the accepted clients sent, averaged by their samples. `singles` may stand in."""
    singles: dict[str, Tensor]
    """The same for each accepted client, if the strategy needs that."""
    buffers: Buffers
    """The mean change of the float buffers, and the largest values of the integer ones. Those that
    are not sent are a single zero and an empty tensor."""
    attachments: dict[str, Tensor]
    """From stages, such as recorded updates."""
    own_floats: Tensor | None = None
    own_integers: Tensor | None = None
    """Each accepted client's buffers, in place of their mean; see `Requirements.single_buffers`."""
    staleness: Integers | None = None
    """Under asynchrony, the server's updates since each client's download. It is not sent."""

    @property
    def weight(self) -> int:
        return int(self.sizes[self.accepted].sum())

    def to_content(self) -> RecordDict:
        return RecordDict({"report": to_record(self.to_tensors())})

    def to_tensors(self) -> dict[str, Tensor]:
        arrays = {
            "clients": self.clients,
            "sizes": self.sizes,
            "accepted": self.accepted,
            "late": self.late,
        }
        roster = {name: torch.from_numpy(array) for name, array in arrays.items()}
        others = self.buffers._asdict()
        each = {"own_floats": self.own_floats, "own_integers": self.own_integers}
        others |= {name: rows for name, rows in each.items() if rows is not None}
        alone = self.accepted.sum() == 1  # as on a device, whose mean is its single update
        means = {n: v for n, v in self.means.items() if not (alone and n in self.singles)}
        groups = flatten(work=self.work, log=self.logs, mean=means, single=self.singles)
        groups |= flatten(attached=self.attachments)
        return roster | others | groups

    @classmethod
    def from_content(cls, content: RecordDict) -> "Report":
        return cls.from_tensors(from_record(content, "report"))

    @classmethod
    def from_tensors(cls, values: dict[str, Tensor]) -> "Report":
        singles = group(values, "single")
        alone = {name: rows[0] for name, rows in singles.items() if len(rows) == 1}
        return cls(
            clients=values["clients"].numpy(),
            sizes=values["sizes"].numpy(),
            accepted=values["accepted"].numpy(),
            late=values["late"].numpy(),
            work=group(values, "work"),
            logs=group(values, "log"),
            means=alone | group(values, "mean"),
            singles=singles,
            buffers=Buffers(values["floats"], values["integers"]),
            attachments=group(values, "attached"),
            own_floats=values.get("own_floats"),
            own_integers=values.get("own_integers"),
        )
