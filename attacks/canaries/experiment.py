"""A side run that passes canaries through a run's privacy mechanism, with that run's settings.

A canary is the worst case that epsilon is about: a client or a sample whose gradient is far beyond
the clipping norm, along a coordinate that nothing else moves. Half of them, drawn at random, take
part. Each has noise and sampling of its own, so one run gives many independent trials.

Nasr et al., "Tight Auditing of Differentially Private Machine Learning", USENIX Security 2023.
"""

import csv
import json
import math
import tempfile
from collections import Counter
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

import fedsim
from fedsim import Aggregate, Cohort, Replies, Server, Strategy, Update
from fedsim.core.notices import collected_notices
from fedsim.core.storage.tensor_files import load_tensors
from fedsim.experiments.run_folder import RunFolder

from .bound import epsilon_lower_bound

_CANARIES, _MOST_CANARIES = 2000, 4000
# A run that is cut short tells no more than the whole, so the bound stays valid.
_MOST_ROUNDS, _MOST_STEPS = 300, 4000
_STEEPNESS = 1e6
_NEARLY_ALL_TOLD_APART = 5.0  # with every canary found and no false alarm, the bound is about 5.2


@dataclass(frozen=True)
class _Mechanism:
    section: dict[str, Any]
    """The side run's `[privacy]`."""
    rate: float
    steps: int
    """How often the most exposed client or sample met the noise."""


def empirical_epsilon(folder: RunFolder, seed: int) -> float | None:
    """None if the sampling rate is too small for canaries."""
    mechanism = _mechanism_of(folder)
    section, drawn = mechanism.section, max(1, math.floor(mechanism.rate * _CANARIES))
    count = math.ceil(drawn / mechanism.rate - 1e-9)  # never a higher rate than the run's
    if not mechanism.steps:
        return 0.0
    if count > _MOST_CANARIES:
        return None
    present = torch.rand(count, generator=torch.Generator().manual_seed(seed)) < 0.5
    section = section | {"noise_seed": 0}  # so that `seed` repeats the bound
    scenario = {"seed": seed, "rounds": min(mechanism.steps, _MOST_ROUNDS), "privacy": section}
    if section["unit"] == "sample":
        client = {"batch_size": drawn, "steps": min(mechanism.steps, _MOST_STEPS)}
        scores = _final_weights(scenario | {"rounds": 1}, present, 1, client=client)
    elif section["noise_at"] == "server":
        server = {"clients_per_round": drawn, "sampling": "poisson"} if drawn < count else {}
        scores = _final_weights(scenario, present, count, server=server)
    else:
        scores = _summed_steps(scenario, present)
    return epsilon_lower_bound(scores[present], scores[~present], section["delta"])


def is_ceiling(bound: float) -> bool:
    """Whether nearly all canaries were told apart, so that only more of them could show more."""
    return bound > _NEARLY_ALL_TOLD_APART


def _mechanism_of(folder: RunFolder) -> _Mechanism:
    terms = {"unit": "client"} | folder.read_summary()["privacy"]
    keys = ("unit", "noise_at", "noise_multiplier", "clip_norm")
    section = {key: terms[key] for key in (*keys, "delta")}
    with folder.reading():
        if terms["unit"] == "sample":
            with (folder.path / "client-epsilons.csv").open() as file:
                worst = max(csv.DictReader(file), key=lambda row: float(row["epsilon"]))
            return _Mechanism(section, float(worst["rate"]), int(worst["steps"]))
        lines = (folder.path / "ledger.jsonl").read_text().splitlines()
        charged = Counter(client for x in lines for client in json.loads(x).get("clients", [0]))
        return _Mechanism(section, terms["rate"], max(charged.values(), default=0))


def _final_weights(
    scenario: dict[str, Any], present: Tensor, clients: int, **sections: dict[str, Any]
) -> Tensor:
    """Each canary has a weight of its own. An absent one has no gradient."""
    return _run(scenario | sections, present.float().diag(), clients, None)


def _summed_steps(scenario: dict[str, Any], present: Tensor) -> Tensor:
    """The server sees each client's steps, and any two may be swapped: here, opposite ones."""
    return _run(scenario, (2 * present.float() - 1).diag(), len(present), _Observer())


def _run(
    scenario: dict[str, Any], inputs: Tensor, clients: int, strategy: Strategy | None
) -> Tensor:
    model = nn.Linear(inputs.shape[1], 1, bias=False)
    nn.init.zeros_(model.weight)
    steepness = _STEEPNESS * scenario["privacy"]["clip_norm"]
    owners = torch.arange(len(inputs)) % clients
    sections = {"data": {"test_fraction": 0}, "partition": {"kind": "column", "column": "owner"}}
    with tempfile.TemporaryDirectory() as out, collected_notices():  # they are not the user's
        result = fedsim.run(
            scenario | sections,
            overrides={"server.evaluate_every": scenario["rounds"], "runtime.device": "cpu"},
            model=model,
            data={"train": (inputs, torch.zeros(len(inputs), 1)), "owner": owners},
            strategy=strategy,
            loss=lambda outputs, _: -steepness * outputs.mean(),
            out=out,
            quiet=True,
        )
        return load_tensors(RunFolder(result.folder).model, "Try again.")["weight"][0]


class _Observer(Strategy):
    """A server that adds up each client's step in a weight of its own."""

    single_updates: ClassVar[bool] = True

    def train(self, cohort: Cohort, z: Tensor) -> Update:
        return Update(send={"delta": cohort.descend(z) - z})

    def aggregate(self, server: Server, replies: Replies) -> Aggregate:
        own = replies.each("delta").gather(1, replies.clients[:, None])[:, 0]
        return Aggregate(model=server.model.index_add(0, replies.clients, own.double()))
