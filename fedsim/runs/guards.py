"""The stages that `[privacy]` and `[record]` put around a strategy."""

from dataclasses import replace

import numpy as np
import torch

from fedsim.data.samples import ClientData
from fedsim.errors import blame_input
from fedsim.federation.coordinator import Coordinator
from fedsim.federation.node import Node, NodeSetup
from fedsim.federation.server_state import ServerState
from fedsim.privacy.risk import RiskEstimate
from fedsim.randomness import seeded
from fedsim.recording.recorder import Recorder
from fedsim.scenario.scenario import Scenario
from fedsim.training.stage import Stage


def guard_stages(
    scenario: Scenario, coordinator: Coordinator, data: ClientData
) -> tuple[list[Stage], dict[str, str]]:
    """The stages of `[privacy]` and `[record]` in their order, and their lines of the summary."""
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
    if scenario.record is not None:
        plan = scenario.record.plan(federation, coordinator.settings, scenario.rounds)
        stages.append(Recorder(plan, scenario.record.truth))
        count = sum(map(len, plan.values()))
        truth = ", with the clients' samples" if scenario.record.truth else ""
        notes["recording"] = f"{count:,} update{'s' * (count > 1)} from round {min(plan)} on{truth}"
    return stages, notes


def rehearse(setup: NodeSetup, coordinator: Coordinator, initial: ServerState) -> None:
    """Take one step on one client, so that a stage can refuse the strategy before the run."""
    client = np.array([np.flatnonzero(setup.data.sizes)[0]])
    server = replace(coordinator.view(initial), clients=torch.from_numpy(client))
    with blame_input("strategy.name: a trial step failed", "Correct it."), seeded(0, "rehearsal"):
        broadcast, assignment = coordinator.instructions(server, initial)
        node = Node(
            replace(setup, data=setup.data.share(client), backend="loop"), torch.device("cpu")
        )
        node.train(broadcast, replace(assignment, epochs=np.zeros(1)))
