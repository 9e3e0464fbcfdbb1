"""The scheduler and the stages that a scenario's sections ask for."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fedsim.core.errors import InputError
from fedsim.core.noise import NoiseSource
from fedsim.experiments.scenario.scenario import Scenario
from fedsim.federation.schedulers.asynchronous import AsynchronousScheduler
from fedsim.federation.schedulers.base import Scheduler
from fedsim.federation.schedulers.clock import ClockScheduler
from fedsim.federation.schedulers.devices import SimulatedDevices
from fedsim.federation.schedulers.efforts import EffortRule, EffortScheduler
from fedsim.federation.schedulers.selecting import SelectingScheduler
from fedsim.federation.schedulers.synchronous import SynchronousScheduler
from fedsim.federation.server.evaluator import Evaluator
from fedsim.federation.server.strategy_calls import StrategyCalls
from fedsim.federation.stages.base import Stage
from fedsim.federation.stages.compression.compressor import compression_stages
from fedsim.federation.stages.context import StageContext
from fedsim.federation.stages.gate import Gate
from fedsim.federation.stages.privacy.plan import is_amplified
from fedsim.federation.stages.privacy.stages import privacy_stages
from fedsim.federation.stages.recording.recorder import recording_stages
from fedsim.federation.stages.secure.plan import secure_stage
from fedsim.federation.strategy_kinds import AsyncStrategy, SelectingStrategy

# By section, in the order in which a client's message passes through them.
_STAGES: dict[str, Callable[[Any, StageContext], list[Stage]]] = {
    "privacy": privacy_stages,
    "compression": compression_stages,
    "record": recording_stages,
}


def build_stages(context: StageContext) -> list[Stage]:
    present = (name for name in _STAGES if name in context.sections)
    stages = [stage for name in present for stage in _STAGES[name](context.sections[name], context)]
    is_secure = context.evaluator.settings.secure_aggregation
    return [*stages, secure_stage(context, stages)] if is_secure else stages


def build_scheduler(
    scenario: Scenario, evaluator: Evaluator, on_devices: bool, noise: NoiseSource
) -> Scheduler:
    federation, server, strategy = evaluator.federation, evaluator.settings, scenario.strategy
    is_async, common = isinstance(strategy, AsyncStrategy), (federation, server, scenario.rounds)
    devices, clock = scenario.devices or (SimulatedDevices() if is_async else None), None
    if devices is not None and not on_devices and not strategy.pools_data:
        clock = devices.clock(len(federation.sizes), scenario.seed, server.deadline)
    scheduler: Scheduler = SynchronousScheduler(*common)
    if scenario.privacy and is_amplified(scenario.privacy, server, on_devices or bool(devices)):
        (secret,) = noise.bits(np.array([scenario.seed], np.uint64)).tolist()
        scheduler = SynchronousScheduler(*common, cohort_seed=secret)
    if isinstance(strategy, AsyncStrategy):
        scheduler = AsynchronousScheduler(*common, strategy.buffer_size, clock)
    elif isinstance(strategy, SelectingStrategy):
        # The gate can be open, since privacy refuses all that another would hide from a choice.
        calls = StrategyCalls(strategy, federation, Gate())
        scheduler = SelectingScheduler(*common, strategy, calls, clock)
    for name, rule in scenario.plugins.items():
        if isinstance(rule, EffortRule):
            if is_async:
                raise InputError(
                    f"{name}: its efforts and payments are those of a cohort, and asynchronous "
                    f"rounds have none. Remove [{name}], or choose a synchronous strategy."
                )
            if scenario.privacy is not None and scenario.privacy.unit == "sample":
                raise InputError(
                    f'{name}: under privacy.unit = "sample", epsilon is for the steps that '
                    f"[client] gives, which efforts would change. Remove [{name}]."
                )
            if not strategy.takes_efforts:
                raise InputError(
                    f"{name}: under this strategy clients do not train for the epochs that they "
                    f'are given. Remove [{name}], or choose another, such as "fedavg" or "fedadmm".'
                )
            efforts = rule.plan(federation.sizes.numpy(), scenario.seed)
            scheduler = EffortScheduler(scheduler, efforts)
    return scheduler if clock is None or is_async else ClockScheduler(scheduler, clock)
