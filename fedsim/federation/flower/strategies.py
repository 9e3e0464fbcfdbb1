"""Flower's Message-API strategies, aggregating the updates of fedsim's clients."""

import logging
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower
from torch import Tensor

from fedsim.core.errors import InputError, blame_input, suggest
from fedsim.core.options import FunctionOptions
from fedsim.federation.cohort import Cohort
from fedsim.federation.flower import object_state
from fedsim.federation.flower.internals import flower_logging_from
from fedsim.federation.flower.simulated_grid import FIRST_NODE_ID, SimulatedGrid
from fedsim.federation.messages import TRAIN
from fedsim.federation.replies import Replies
from fedsim.federation.strategy import Aggregate, Federation, Server, Strategy, Tensors, Update
from fedsim.training.layout import Packing
from fedsim.training.objective import Pull

PREFIX = "flwr:"

_ROBUST = flower.Bulyan, flower.FedMedian, flower.FedTrimmedAvg, flower.Krum, flower.MultiKrum
_NODE_MINIMUMS = ("min_train_nodes", "min_available_nodes")
_SAMPLING = ("fraction_train", "fraction_evaluate", "min_evaluate_nodes", *_NODE_MINIMUMS)


def bundled(name: str) -> type["FlowerStrategy"]:
    known = {
        PREFIX + attribute: found
        for attribute in flower.__all__
        if issubclass(found := getattr(flower, attribute), flower.FedAvg)
    }
    if name not in known:
        raise InputError(f"strategy.name: '{name}' is not known. {suggest(name, known)}")
    return _wrapping(known[name])


def adapted(found: Any) -> type["FlowerStrategy"] | None:
    """`found` as one of our strategies, if it is one of Flower's."""
    if not isinstance(found, type):
        return None
    if any(base.__module__.startswith("flwr.server.strategy") for base in found.__mro__):
        raise InputError(
            f"strategy.name: {found.__name__} is built on the older flwr.server.strategy. "
            "Derive it from a class in flwr.serverapp.strategy."
        )
    return _wrapping(found) if issubclass(found, flower.Strategy) else None


def _wrapping(found: type) -> type["FlowerStrategy"]:
    wrapped = FlowerStrategy.wrapping(found)
    wrapped.buffer_rule = "median" if issubclass(found, _ROBUST) else "mean"
    return wrapped


class _NodeList(SimulatedGrid):
    """Lets a strategy count the round's clients. What it sends, the engine has already sent."""

    def deliver(self, messages: list[Message]) -> list[Message]:
        raise NotImplementedError("a strategy that sends messages itself needs fedsim.run_flower")


class FlowerStrategy(Strategy, FunctionOptions):
    """A Flower strategy, whose constructor takes the section's further keys.

    Clients train as under FedAvg, with the proximal term if it has a `proximal_mu`. Each round
    a new instance gets the last one's attributes, then `configure_train` and `aggregate_train`
    are called. It sees the trainable parameters by name, and `num-examples`.
    """

    single_updates = True

    def check(self, federation: Federation) -> dict[str, str]:
        if sampling := [key for key in _SAMPLING if key in (self.model_extra or {})]:
            raise InputError(
                f"strategy.{sampling[0]}: fedsim chooses the cohorts. Set server.clients_per_round."
            )
        count, start = federation.cohort_size, federation.start.to(federation.layout.dtype)
        jitter = torch.randn(count, 1, generator=federation.generator("trial"))
        with blame_input(
            f"strategy.name: it failed in a trial round of {count} clients",
            "Change its options or the cohort, or run the whole app with fedsim.run_flower.",
        ):
            instance = self._instance()
            model, _, config = _round(
                instance, 1, federation, start, start + 0.01 * jitter, range(count), [1] * count
            )
            object_state.capture(instance)
        if model is None:
            raise InputError(
                f"strategy.name: it made no model from a trial round of {count} clients. It may "
                "need more: raise server.clients_per_round, or change its options."
            )
        unread = sorted(set(config) - {"server-round", "proximal-mu"})
        return {"ignored": f"its configuration for clients: {', '.join(unread)}"} if unread else {}

    def server_state(self, federation: Federation) -> Tensors:
        return object_state.capture(self._instance())

    def broadcast(self, server: Server) -> Tensors:
        mu = getattr(self._instance(server.state), "proximal_mu", 0)
        return {"mu": torch.tensor(mu, dtype=torch.float64)} if mu else {}

    def train(self, cohort: Cohort, z: Tensor) -> Update:
        pull = Pull(z, cohort.received["mu"]) if cohort.received else None
        return Update(send={"model": cohort.descend(z, pull)})

    def aggregate(self, server: Server, replies: Replies) -> Aggregate:
        instance, models = self._instance(server.state), replies.each("model")
        senders = replies.clients.tolist(), replies.sizes.tolist()
        start = server.model.to(models.dtype)
        model, log, _ = _round(instance, server.round, server.federation, start, models, *senders)
        return Aggregate(
            server.model if model is None else model, object_state.capture(instance), log
        )

    def _instance(self, state: Tensors | None = None) -> Any:
        with flower_logging_from(logging.WARNING):
            instance = self.call("strategy")
        for name in _NODE_MINIMUMS:  # else it would wait for ever for a larger cohort
            if hasattr(instance, name):
                setattr(instance, name, 1)
        if state is not None:
            object_state.restore(instance, state)
        return instance


def _round(
    instance: Any,
    round: int,
    federation: Federation,
    start: Tensor,
    models: Tensor,
    clients: range | list[int],
    sizes: list[int],
) -> tuple[Tensor | None, dict[str, float | Tensor], ConfigRecord]:
    """The strategy's new model, its metrics, and what it wanted to tell the clients."""
    packing, config = federation.layout.parameters, ConfigRecord()
    nodes = [FIRST_NODE_ID + client for client in clients]
    grid = _NodeList(nodes)
    weight_key = getattr(instance, "weighted_by_key", "num-examples")
    replies = [
        Message(
            RecordDict(
                {"arrays": _named(packing, model), "metrics": MetricRecord({weight_key: n})}
            ),
            reply_to=Message(RecordDict(), node, TRAIN),
        )
        for node, model, n in zip(nodes, models, sizes, strict=True)
    ]
    with flower_logging_from(logging.WARNING):
        list(instance.configure_train(round, _named(packing, start), config, grid))
        arrays, metrics = instance.aggregate_train(round, replies)
    log = {name: value for name, value in (metrics or {}).items() if not isinstance(value, list)}
    if arrays is None:
        return None, log, config
    values = [torch.from_numpy(arrays[name].numpy()) for name in packing.names]
    return packing.join(values), log, config


def _named(packing: Packing, flat: Tensor) -> ArrayRecord:
    return ArrayRecord(dict(zip(packing.names, packing.split(flat), strict=True)))
