"""The scheduler and the stages that a scenario's sections ask for."""

import numpy as np

from fedsim.experiments.scenario.scenario import Scenario
from fedsim.federation.plan import Plan
from fedsim.federation.schedulers.asynchronous import AsynchronousScheduler
from fedsim.federation.schedulers.base import Scheduler
from fedsim.federation.schedulers.clock import ClockScheduler
from fedsim.federation.schedulers.devices import SimulatedDevices
from fedsim.federation.schedulers.efforts import EffortRule, EffortScheduler
from fedsim.federation.schedulers.selecting import SelectingScheduler
from fedsim.federation.schedulers.synchronous import SynchronousScheduler
from fedsim.federation.server.strategy_calls import StrategyCalls
from fedsim.federation.stages.adversary.byzantine import Byzantine
from fedsim.federation.stages.base import Stage
from fedsim.federation.stages.compression.compressor import Compression
from fedsim.federation.stages.privacy.plan import is_amplified
from fedsim.federation.stages.privacy.stage import Privacy
from fedsim.federation.stages.recording.recorder import Recording
from fedsim.federation.stages.secure.stage import SecureAggregation
from fedsim.federation.strategy_kinds import SelectingStrategy


def stages_of(scenario: Scenario) -> dict[str, Stage]:
    """By name, in the order in which a client's update passes them, in simulation and on devices.

    Other packages' stages come before privacy, so that whatever they send must pass its gate.
    """
    adversary, travels = scenario.adversary, not scenario.strategy.pools_data
    stages: dict[str, Stage] = {}
    if isinstance(adversary, Byzantine) and adversary.clients and travels:
        stages["adversary"] = adversary
    stages |= {name: own for name, own in scenario.plugins.items() if isinstance(own, Stage)}
    if scenario.privacy is not None:
        stages["privacy"] = Privacy(scenario.privacy, scenario.record)
    if scenario.compression is not None and travels:
        stages["compression"] = Compression(scenario.compression)
    if scenario.record is not None:
        stages["record"] = Recording(scenario.record)
    if scenario.server.secure_aggregation:
        stages["secure"] = SecureAggregation()
    return stages


def build_scheduler(scenario: Scenario, plan: Plan) -> Scheduler:
    federation, needs, strategy = plan.federation, plan.requirements, plan.strategy
    devices = scenario.devices or (SimulatedDevices() if needs.is_asynchronous else None)
    clock, common = None, (federation, plan.server, plan.rounds)
    if devices is not None and not plan.on_devices and not needs.pools_data:
        clock = devices.clock(len(federation.sizes), scenario.seed, plan.server.deadline)
    scheduler: Scheduler = SynchronousScheduler(*common)
    if needs.buffer_size is not None:
        return AsynchronousScheduler(*common, needs.buffer_size, clock)
    if isinstance(strategy, SelectingStrategy):
        # It needs no private view, since privacy refuses all that would have to be hidden from it.
        scheduler = SelectingScheduler(*common, strategy, StrategyCalls(plan), clock)
    elif scenario.privacy and is_amplified(scenario.privacy, plan):
        (secret,) = plan.noise.bits(np.array([scenario.seed], np.uint64)).tolist()
        scheduler = SynchronousScheduler(*common, cohort_seed=secret)
    for rule in scenario.plugins.values():
        if isinstance(rule, EffortRule):
            efforts = rule.plan(federation.sizes.numpy(), scenario.seed)
            scheduler = EffortScheduler(scheduler, efforts)
    return scheduler if clock is None else ClockScheduler(scheduler, clock)
