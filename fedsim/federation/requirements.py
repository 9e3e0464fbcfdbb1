"""All that the engine needs to know of a strategy, read from its class in one place."""

import dis
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from fedsim.federation.strategy import Strategy
from fedsim.federation.strategy_kinds import (
    AsyncStrategy,
    PartialStrategy,
    PersonalStrategy,
    SelectingStrategy,
)
from fedsim.training.parts import Part


@dataclass(frozen=True)
class Requirements:
    """The first seven are the class attributes of `Strategy`, which describes them."""

    single_updates: bool
    own_models: bool
    shares_model: bool
    takes_efforts: bool
    pools_data: bool
    uses_server_samples: bool
    buffer_rule: Literal["mean", "median"]
    reads_model: bool
    """Whether `train` may read the server's model. If it cannot, the model is not sent."""
    buffer_size: int | None
    """For an asynchronous strategy, how many updates make a round."""
    selects_cohort: bool
    polls: bool
    divides_model: bool
    """Whether it may keep or freeze a part. The model may yet have no such layers."""
    keeps_a_part: bool
    has_personal_models: bool
    """Whether `personal_model` decides which model serves a client."""
    has_global_model: bool
    state_is_mean_over: Literal["samples", "clients"] | None

    @classmethod
    def of(cls, strategy: Strategy) -> "Requirements":
        selects = isinstance(strategy, SelectingStrategy)
        return cls(
            single_updates=strategy.single_updates,
            own_models=strategy.own_models,
            shares_model=strategy.shares_model,
            takes_efforts=strategy.takes_efforts,
            pools_data=strategy.pools_data,
            uses_server_samples=strategy.uses_server_samples,
            buffer_rule=strategy.buffer_rule,
            reads_model=_uses_its_third_argument(type(strategy).train),
            buffer_size=strategy.buffer_size if isinstance(strategy, AsyncStrategy) else None,
            selects_cohort=selects,
            polls=selects and _owner(strategy, "poll") is not SelectingStrategy,
            divides_model=isinstance(strategy, PartialStrategy),
            keeps_a_part=isinstance(strategy, PartialStrategy) and strategy.kept_part() != Part(),
            has_personal_models=isinstance(strategy, PersonalStrategy),
            has_global_model=not isinstance(strategy, PersonalStrategy)
            or strategy.has_global_model,
            state_is_mean_over=_state_is_mean_over(strategy),
        )

    @property
    def is_asynchronous(self) -> bool:
        return self.buffer_size is not None

    @property
    def samples_cohorts(self) -> bool:
        """Whether `[server]` decides who trains in a round."""
        return not (self.is_asynchronous or self.selects_cohort)

    @property
    def evaluates_own_models(self) -> bool:
        """Whether the server scores a sample of the clients' models on its samples."""
        return self.own_models or not self.shares_model

    @property
    def sends_buffers(self) -> bool:
        return self.shares_model or self.own_models

    @property
    def single_buffers(self) -> bool:
        """Whether the server needs each client's buffers, and not only their mean."""
        return self.own_models or self.is_asynchronous or self.buffer_rule != "mean"


def _owner(strategy: Strategy, name: str) -> type:
    return next(base for base in type(strategy).__mro__ if name in vars(base))


def _state_is_mean_over(strategy: Strategy) -> Literal["samples", "clients"] | None:
    """A subclass that declares other state does not inherit what was said of its parent's."""
    speaker = _owner(strategy, "server_state_is_mean_over")
    is_current = issubclass(speaker, _owner(strategy, "server_state"))
    return strategy.server_state_is_mean_over() if is_current else None


def _uses_its_third_argument(method: Callable[..., Any]) -> bool:
    """False only if no instruction names it, in which case its value cannot matter."""
    code = getattr(method, "__code__", None)
    if code is None or code.co_argcount < 3 or {"locals", "vars", "eval"} & set(code.co_names):
        return True
    name, operands = code.co_varnames[2], [step.argval for step in dis.get_instructions(code)]
    return any(name in (value if isinstance(value, tuple) else [value]) for value in operands)
