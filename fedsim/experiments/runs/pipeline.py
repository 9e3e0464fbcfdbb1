"""The scheduler and the stages that a scenario's sections ask for."""

from collections.abc import Callable
from typing import Any

from fedsim.core.errors import InputError
from fedsim.experiments.scenario.scenario import Scenario
from fedsim.federation.schedulers.base import Scheduler
from fedsim.federation.schedulers.clock import ClockScheduler
from fedsim.federation.schedulers.efforts import EffortRule, EffortScheduler
from fedsim.federation.schedulers.synchronous import SynchronousScheduler
from fedsim.federation.server.evaluator import Evaluator
from fedsim.federation.stages.base import Stage
from fedsim.federation.stages.compression.compressor import Compressor
from fedsim.federation.stages.context import StageContext
from fedsim.federation.stages.privacy.stages import privacy_stages
from fedsim.federation.stages.recording.recorder import recording_stages

# By section, in the order in which a client's message passes through them.
_STAGES: dict[str, Callable[[Any, StageContext], list[Stage]]] = {
    "privacy": privacy_stages,
    "compression": lambda codec, _: [Compressor(codec)],
    "record": recording_stages,
}


def build_stages(context: StageContext) -> list[Stage]:
    present = (name for name in _STAGES if name in context.sections)
    return [stage for name in present for stage in _STAGES[name](context.sections[name], context)]


def build_scheduler(scenario: Scenario, evaluator: Evaluator, on_devices: bool) -> Scheduler:
    federation, server, strategy = evaluator.federation, evaluator.settings, scenario.strategy
    scheduler: Scheduler = SynchronousScheduler(federation, server, scenario.rounds)
    for name, rule in scenario.plugins.items():
        if isinstance(rule, EffortRule):
            if not strategy.takes_efforts:
                raise InputError(
                    f"{name}: under this strategy clients do not train for the epochs that they "
                    f'are given. Remove [{name}], or choose another, such as "fedavg" or "fedadmm".'
                )
            efforts = rule.plan(federation.sizes.numpy(), scenario.seed)
            scheduler = EffortScheduler(scheduler, efforts)
    if scenario.devices is not None and not on_devices and not strategy.pools_data:
        clock = scenario.devices.clock(len(federation.sizes), scenario.seed, server.deadline)
        scheduler = ClockScheduler(scheduler, clock)
    return scheduler
