"""The stages that `[privacy]`, `[compression]` and `[record]` put around a strategy."""

from dataclasses import replace

import numpy as np
import torch

from fedsim.compression.compressor import Compressor
from fedsim.data.samples import ClientData
from fedsim.errors import InputError, blame_input
from fedsim.federation.messages import OWN_BUFFERS
from fedsim.federation.stage import Stage
from fedsim.node.node import Node, NodeSetup
from fedsim.privacy.risk import RiskEstimate
from fedsim.randomness import seeded
from fedsim.recording.recorder import Recorder
from fedsim.scenario.scenario import Scenario
from fedsim.server.coordinator import Coordinator
from fedsim.server.state import ServerState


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
        stages.append(privacy.mechanism)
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
    """Take one step on one client, so that a stage can refuse the strategy before the run.

    It also shows which messages there are for error feedback to remember.
    """
    client = np.array([np.flatnonzero(setup.data.sizes)[0]])
    server = replace(coordinator.view(initial), clients=torch.from_numpy(client))
    with blame_input("strategy.name: a trial step failed", "Correct it."), seeded(0, "rehearsal"):
        broadcast, assignment = coordinator.instructions(server, initial)
        node = Node(
            replace(setup, data=setup.data.share(client), backend="loop"), torch.device("cpu")
        )
        report = node.train(broadcast, replace(assignment, epochs=np.zeros(1)))
    names = tuple(name for name, mean in report.means.items() if mean.shape == initial.model.shape)
    stages = (
        replace(stage, fed_back=tuple(name for name in names if name != OWN_BUFFERS))
        if isinstance(stage, Compressor) and stage.codec.error_feedback
        else stage
        for stage in setup.stages
    )
    return replace(setup, stages=tuple(stages))
