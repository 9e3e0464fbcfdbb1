"""The stages that `[privacy]`, `[compression]` and `[record]` put around a strategy."""

import logging
from dataclasses import replace

from fedsim.core.errors import InputError, abridge, blame_input
from fedsim.data.samples import ClientData
from fedsim.experiments.scenario.scenario import Scenario
from fedsim.federation.node.node import NodeSetup
from fedsim.federation.server.coordinator import Coordinator
from fedsim.federation.server.state import ServerState
from fedsim.federation.stages.base import Stage
from fedsim.federation.stages.compression.compressor import Compressor
from fedsim.federation.stages.privacy.disclosures import Disclosure, from_recording
from fedsim.federation.stages.privacy.gate import PrivacyGate
from fedsim.federation.stages.privacy.risk import RiskEstimate
from fedsim.federation.stages.recording.recorder import Recorder
from fedsim.federation.trial_round import Rehearsal, rehearse

logger = logging.getLogger(__name__)


def plan_stages(
    scenario: Scenario, coordinator: Coordinator, data: ClientData
) -> tuple[list[Stage], dict[str, str]]:
    """The stages in their order, and their lines of the summary."""
    stages: list[Stage] = []
    notes: dict[str, str] = {}
    federation = coordinator.federation
    if (privacy := coordinator.privacy) is not None:
        client, rows = privacy.settings.risk_client, privacy.settings.risk_samples
        if client is not None:
            test = coordinator.evaluator.held_out.get("test")
            stages.append(RiskEstimate.of(privacy.mechanism, data, client, rows, test))
        if scenario.record is not None:
            privacy.gate.disclosed.update(from_recording(privacy.settings, scenario.record.truth))
        stages += [privacy.mechanism, privacy.gate]
        notes |= privacy.notes(federation)
    if (codec := scenario.compression) is not None:
        if privacy is not None and not privacy.mechanism.on_client:
            raise InputError(
                "compression: it would undo the bound on each update that noise at the server "
                'relies on. Set privacy.noise_at = "client", or remove [compression].'
            )
        stages.append(Compressor(codec))
        feedback = ", with error feedback" if codec.error_feedback else ""
        notes["compression"] = f"of each update, by {codec.describe()}{feedback}"
    if scenario.record is not None:
        plan = scenario.record.plan(federation, coordinator.online, scenario.rounds)
        stages.append(Recorder(plan, scenario.record.truth))
        count = sum(map(len, plan.values()))
        truth = ", with the clients' samples" if scenario.record.truth else ""
        notes["recording"] = f"{count:,} update{'s' * (count > 1)} from round {min(plan)} on{truth}"
    return stages, notes


def rehearsed(setup: NodeSetup, coordinator: Coordinator, initial: ServerState) -> NodeSetup:
    """Try the strategy before the run, so that a stage can refuse it, or adapt to it."""
    with blame_input("strategy.name: a trial step failed", "Correct it."):
        trial = rehearse(setup, coordinator, initial)
    stages = tuple(_adapted(stage, trial) for stage in setup.stages)
    return replace(setup, stages=stages)


def _adapted(stage: Stage, trial: Rehearsal) -> Stage:
    if isinstance(stage, Compressor):
        if not trial.model_sized:
            logger.warning(
                "[compression] has no effect: the strategy sends nothing of the model's size and "
                "type."
            )
        return replace(stage, fed_back=trial.model_sized if stage.codec.error_feedback else ())
    if not isinstance(stage, PrivacyGate):
        return stage
    if trial.withheld_logs:
        logger.warning(
            "The strategy's log of %s is withheld, because noise at the server does not cover it.",
            abridge(trial.withheld_logs),
        )
    if trial.stops_early:
        stage.disclosed.add(Disclosure.STOPPING)
        logger.warning("Epsilon also does not cover %s.", Disclosure.STOPPING)
    if trial.mixes_clients:
        logger.warning(
            "The strategy's update of a client depends on the others that train beside it, which "
            "epsilon does not allow for. Clients therefore train one at a time, which is slower."
        )
    return replace(stage, one_at_a_time=trial.mixes_clients)
