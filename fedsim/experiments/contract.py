"""The checks that every strategy must pass, and that `fedsim check` runs on a user's."""

import importlib.util
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Literal, get_args
from unittest.mock import patch

import torch
from torch import Tensor, nn

from fedsim.core.errors import InputError, RunError, without_advice
from fedsim.core.storage.tensor_files import load_tensors
from fedsim.experiments.run_folder import RunFolder
from fedsim.experiments.runs.lifecycle import resume_run, start_run
from fedsim.experiments.runs.request import Request
from fedsim.experiments.runs.result import Result
from fedsim.experiments.scenario.draft import Draft
from fedsim.experiments.scenario.scenario import check_scenario
from fedsim.federation.cohort import Cohort
from fedsim.federation.requirements import Requirements
from fedsim.federation.strategy import Strategy, Update
from fedsim.training.backends.base import CHUNK_BYTES
from fedsim.training.backends.choice import BackendName
from fedsim.training.parts import Part, has_patterns

_CLIENTS = 24
_SIZES = [1, 2, 3, 5, 9, 12] * (_CLIENTS // 6)
_ROUNDS_TO_OPTIMUM = 300
_NEAR_OPTIMUM = 0.1
_ROWS_APART = (
    "In train, a row must depend on that client alone: reduce along dim=1, and draw noise with "
    "cohort.normal."
)


class ContractError(Exception):
    """A strategy violated the contract."""


@dataclass(frozen=True)
class CheckResult:
    check: str
    outcome: Literal["passed", "failed", "refused", "skipped"]
    detail: str = ""


class Harness:
    """Small federations in float64, with few enough parameters for second-order methods."""

    def __init__(self, strategy: dict[str, Any], folder: Path) -> None:
        """`strategy` is a scenario's `[strategy]` section."""
        self._section = strategy
        self._folders = (folder / str(number) for number in count())
        given = check_scenario(Draft.read({"strategy": strategy}), {}).strategy
        self.strategy = _for_small_models(given)
        self.live = {} if self.strategy is given else {"strategy": self.strategy}
        self._updates_in_a_round = Requirements.of(given).buffer_size or _CLIENTS

    def run(self, overrides: dict[str, Any], stop_after: int | None = None, **live: Any) -> Result:
        scenario = {"strategy": self._section, "server": {"evaluate_every": 0}}
        request = Request(overrides, self.live | live, stop_after, quiet=True, curves=False)
        return start_run(scenario, next(self._folders), request)

    def minimise(self, centres: list[float], overrides: dict[str, Any]) -> Tensor:
        keys = {"data.name": "quadratic", "data.centres": centres, "client.lr": 0.3}
        result = self.run(keys | {"rounds": _ROUNDS_TO_OPTIMUM} | overrides)
        return result.model.get_parameter("x").detach()

    def classify(self, model: nn.Module, overrides: dict[str, Any], **arguments: Any) -> Result:
        """A few rounds on clients of 1 to 12 samples, half of them a round."""
        keys = {
            "partition.kind": "column",
            "partition.test_fraction": 0.2,
            "server.clients_per_round": _CLIENTS // 2,
        }
        keys |= {
            "rounds": 4 * math.ceil(_CLIENTS // 2 / self._updates_in_a_round),
            "client.batch_size": 4,
            "client.epochs": 2,
            "client.weight_decay": 0.01,
        }
        return self.run(keys | overrides, model=model, data=_data(), **arguments)


def _with_methods(strategy: Strategy, **methods: Callable[..., Any]) -> Strategy:
    changed, kind = strategy.model_copy(), type(strategy)
    object.__setattr__(changed, "__class__", type(kind.__name__, (kind,), methods))
    return changed


def _for_small_models(strategy: Strategy) -> Strategy:
    """A part that is given by patterns names layers of other models. The head stands in for it."""
    hooks = ("kept_part", "frozen_part") if Requirements.of(strategy).divides_model else ()
    named = {
        hook: lambda _: Part.head() for hook in hooks if has_patterns(getattr(strategy, hook)())
    }
    return _with_methods(strategy, **named) if named else strategy


def _data() -> dict[str, Any]:
    inputs = torch.randn(sum(_SIZES) + 20, 2, generator=torch.Generator().manual_seed(0))
    labels = (inputs.sum(dim=1) > 0).long()
    owners = [client for client, size in enumerate(_SIZES) for _ in range(size)]
    return {
        "train": (inputs[20:], labels[20:]),
        "test": (inputs[:20], labels[:20]),
        "server": (-inputs[:20], 1 - labels[:20]),
        "client": owners,
    }


def _network(middle: nn.Module) -> nn.Sequential:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(2, 2), middle, nn.Linear(2, 2)).double()


def _require(holds: bool | Tensor, otherwise: str) -> None:
    if not holds:
        raise ContractError(otherwise)


def _require_same(result: Result, other: Result, tolerance: float, otherwise: str) -> None:
    ours, theirs = result.model.state_dict(), other.model.state_dict()
    distance = max(float((ours[name] - theirs[name]).abs().max()) for name in ours)
    _require(distance <= tolerance, f"the models differ by {distance:.2g}. {otherwise}")
    distance = abs(result.summary["personal_loss"] - other.summary["personal_loss"])
    _require(distance <= tolerance, f"the personal losses differ by {distance:.2g}. {otherwise}")


def _require_optimum(found: Tensor) -> None:
    _require(
        (found - 1).abs().max() <= _NEAR_OPTIMUM,
        f"from (0, 0) it reached {[round(x, 3) for x in found.tolist()]} in {_ROUNDS_TO_OPTIMUM} "
        "rounds, and the optimum is (1, 1).",
    )


def finds_a_known_optimum(harness: Harness) -> None:
    # Clients that share no model can find only an optimum that they have in common.
    centres = [0.5, 1.0, 1.5] if harness.strategy.shares_model else [1.0] * 3
    _require_optimum(harness.minimise(centres * (_CLIENTS // 3), {}))


def copes_with_partial_participation(harness: Harness) -> None:
    _require_optimum(
        harness.minimise([1.0] * _CLIENTS, {"server.clients_per_round": _CLIENTS // 2})
    )


def loop_equals_batched(harness: Harness) -> None:
    """The reference has a chunk for each client, so that a method which mixes their rows shows."""
    with patch.dict(CHUNK_BYTES, cpu=1):
        keys = {"runtime.backend": "loop", "runtime.device": "cpu"}
        alone = harness.classify(_network(nn.Tanh()), keys)
    for backend in get_args(BackendName):
        together = harness.classify(_network(nn.Tanh()), {"runtime.backend": backend})
        _require_same(together, alone, 1e-6, f"{_ROWS_APART} Or does it amplify rounding?")


def local_equals_ray(harness: Harness) -> None:
    local, ray = (
        harness.classify(_network(nn.BatchNorm1d(2)), {"runtime.kind": kind, "runtime.workers": 2})
        for kind in ("local", "ray")
    )
    _require_same(ray, local, 1e-6, _ROWS_APART)


def resume_equals_unbroken(harness: Harness) -> None:
    model = _network(nn.BatchNorm1d(2))
    stopped = harness.classify(model, {}, stop_after=2)
    unbroken = harness.classify(model, {})
    live = harness.live | {"model": model, "data": _data()}
    resumed = resume_run(stopped.folder, Request(live=live, quiet=True, curves=False))
    advice = "Keep all state in server_state and client_state, and take random numbers from fedsim."
    _require_same(resumed, unbroken, 0, advice)


def copes_with_batch_norm(harness: Harness) -> None:
    result = harness.classify(_network(nn.BatchNorm1d(2)), {})
    tensors, own = result.model.state_dict(), RunFolder(result.folder).client_models
    if Requirements.of(harness.strategy).divides_model and own.exists():
        rows = load_tensors(own, "Check again.")
        busiest = rows.get("1.num_batches_tracked", torch.zeros(1)).argmax()
        tensors |= {name: values[busiest] for name, values in rows.items()}
    counter, variance = tensors["1.num_batches_tracked"], tensors["1.running_var"]
    _require(counter > 0 and counter.dtype == torch.int64, "the batch counter did not count.")
    _require(((variance > 0) & (variance != 1)).all(), "the running variance is not usable.")


def sends_the_buffers_of_the_shared_model(harness: Harness) -> None:
    """The engine sends the buffers of the first descent, so that must train the shared model."""
    steps: list[list[float]] = []

    def run(shift: float) -> Result:
        def train(self: Strategy, cohort: Cohort, z: Tensor) -> Update:
            descend, own = cohort.descend, list[float]()

            def observed(*arguments: Any, **options: Any) -> Tensor:
                result = descend(*arguments, **options)
                if not cohort._training.has_trained_shared:
                    return result
                own.append(float(cohort.steps.max()))
                return result + shift * (len(own) == 1)

            vars(cohort)["descend"] = observed
            steps.append(own)
            return kind.train(self, cohort, z)

        strategy, kind = _with_methods(harness.strategy, train=train), type(harness.strategy)
        return harness.classify(_network(nn.BatchNorm1d(2)), {"rounds": 1}, strategy=strategy)

    model = run(0).model
    if max(map(len, steps)) > 1:
        counted = model.get_buffer("1.num_batches_tracked") <= max(own[0] for own in steps if own)
        _require(counted, "BatchNorm counted the batches of more than one descent.")
        shifted = run(0.1).model
        _require(
            not all(map(torch.equal, model.parameters(), shifted.parameters())),
            "the first call of descend does not reach the shared model, yet its buffers are the "
            "ones that are sent. Train the shared model first.",
        )


def copes_with_frozen_and_tied_weights(harness: Harness) -> None:
    model = _network(nn.Linear(2, 2).requires_grad_(False))
    model[2].weight = model[0].weight
    before, after = model.state_dict(), harness.classify(model, {}).model.state_dict()
    _require(torch.equal(after["1.weight"], before["1.weight"]), "a frozen weight changed.")
    _require(torch.equal(after["0.weight"], after["2.weight"]), "tied weights came apart.")
    # The server's copy of a kept or frozen part stays as it began, and the tied weight may be one.
    watched = list(after) if Requirements.of(harness.strategy).divides_model else ["0.weight"]
    _require(any(not torch.equal(after[n], before[n]) for n in watched), "nothing was trained.")


def copes_with_tiny_clients(harness: Harness) -> None:
    keys = {"partition.kind": "quantity", "partition.clients": _CLIENTS, "partition.min_samples": 0}
    keys |= {"partition.alpha": 2, "data.train_size": 2 * _CLIENTS, "client.batch_size": 32}
    summary = harness.classify(_network(nn.Tanh()), keys).summary
    _require(not summary["rejected_updates"], "an update of a tiny client was not finite.")


CHECKS: list[Callable[[Harness], None]] = [
    finds_a_known_optimum,
    copes_with_partial_participation,
    loop_equals_batched,
    resume_equals_unbroken,
    copes_with_batch_norm,
    sends_the_buffers_of_the_shared_model,
    copes_with_frozen_and_tied_weights,
    copes_with_tiny_clients,
    local_equals_ray,
]


def run_checks(harness: Harness) -> Iterator[CheckResult]:
    for check in CHECKS:
        name = check.__name__.replace("_", " ")
        if check is local_equals_ray and importlib.util.find_spec("ray") is None:
            yield CheckResult(name, "skipped", "Ray is not installed.")
            continue
        try:
            check(harness)
        except InputError as refusal:
            # With a cause, it wraps a crash in the strategy. Without, the strategy refused.
            yield CheckResult(name, "failed" if refusal.__cause__ else "refused", str(refusal))
        except RunError as error:
            yield CheckResult(name, "failed", without_advice(error))
        except ContractError as error:
            yield CheckResult(name, "failed", str(error))
        else:
            yield CheckResult(name, "passed")
