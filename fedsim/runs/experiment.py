"""Everything that a scenario describes, loaded and checked before the first round."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedsim.data.dataset import load_dataset
from fedsim.data.samples import ClientData
from fedsim.data.spec import DataSpec
from fedsim.errors import blame_input
from fedsim.federation.coordinator import Coordinator
from fedsim.federation.evaluator import Evaluator
from fedsim.federation.node import Node, NodeSetup
from fedsim.federation.server_state import ServerState
from fedsim.federation.strategy import Federation
from fedsim.models.assembly import Assembled, assemble
from fedsim.privacy.plan import Privacy
from fedsim.privacy.risk import RiskEstimate
from fedsim.randomness import seeded
from fedsim.recording.recorder import Recorder
from fedsim.scenario.scenario import Scenario
from fedsim.training.backends.choice import choose_backend
from fedsim.training.stage import Stage


@dataclass(frozen=True)
class Experiment:
    scenario: Scenario
    spec: DataSpec
    data_checksum: str
    assembled: Assembled
    setup: NodeSetup
    coordinator: Coordinator
    initial: ServerState
    notes: dict[str, str]

    @classmethod
    def prepare(cls, scenario: Scenario, start: dict[str, Tensor] | None = None) -> "Experiment":
        """`start`, a `state_dict`, replaces the initial weights of the scenario's model."""
        scenario.runtime.check()
        data = load_dataset(scenario.data, scenario.partition.wanted(scenario.seed))
        owners, clients = scenario.partition.split(data, scenario.seed)
        checksum = data.checksum(owners)
        scenario.server.check(clients)
        assembled = assemble(scenario.model, scenario.loss, data, scenario.seed, start)
        model, layout = assembled.model, assembled.model.layout
        if scenario.runtime.backend != "auto":
            choose_backend(scenario.runtime.backend, model, assembled.examples, on_gpu=False)

        plot = scenario.adversary.plot(clients, scenario.seed)
        samples = plot.poison(data.spec.prepare(data.train, layout.dtype), owners, data.spec)
        server = scenario.server
        if scenario.strategy.pools_data:
            owners, clients, server = np.zeros_like(owners), 1, server.for_one_client()
        shares = ClientData.from_owners(samples, owners, clients)
        parameters, buffers = layout.read(model.module)
        federation = Federation(
            start=parameters.double(),
            sizes=torch.from_numpy(shares.sizes),
            cohort_size=server.cohort_size(clients),
            settings=scenario.client,
            seed=scenario.seed,
            layout=layout,
        )
        device = scenario.runtime.device_here()
        held_out = {
            n: data.spec.prepare(s, layout.dtype).to(device) for n, s in data.held_out.items()
        }
        evaluator = Evaluator(
            model.copy_to(device), held_out, federation, scenario.strategy, server
        )
        privacy = None
        if scenario.privacy is not None:
            scores_clients = server.evaluate_clients or not held_out
            privacy = Privacy.plan(
                scenario.privacy,
                federation,
                scenario.strategy,
                server,
                scenario.rounds,
                data.spec,
                scores_clients,
            )
        coordinator = Coordinator(
            federation, scenario.strategy, server, scenario.rounds, evaluator, privacy
        )
        with blame_input("strategy.name: setting the strategy up failed", "Correct it."):
            notes = scenario.strategy.check(federation) | plot.notes()
            initial = coordinator.initial_state(buffers)
            scenario.strategy.client_state(parameters.clone())
        guards, guard_notes = _guards(scenario, coordinator, shares)
        setup = NodeSetup(
            model=model,
            examples=assembled.examples,
            backend=scenario.runtime.backend,
            settings=scenario.client,
            strategy=scenario.strategy,
            stages=(*([] if scenario.strategy.pools_data else [plot]), *guards),
            seed=scenario.seed,
            data=shares,
        )
        if guards:
            _rehearse(setup, coordinator, initial)
        notes |= guard_notes
        return cls(scenario, data.spec, checksum, assembled, setup, coordinator, initial, notes)

    def overview(self) -> dict[str, str]:
        """The lines of the start-up summary that do not depend on the runtime."""
        scenario, document = self.scenario, self.scenario.document
        sizes, client, server = self.setup.data.sizes, scenario.client, self.coordinator.settings
        layout = self.assembled.model.layout
        cohort = (
            "listed cohorts" if server.cohorts else f"{server.clients_per_round or 'all'} a round"
        )
        unusual = scenario.strategy.model_dump(mode="json", exclude_defaults=True)
        options = ", ".join(f"{option} {value}" for option, value in unusual.items())
        return {
            "data": f"{document['data']['name']}: {self._data_in_words()}",
            "clients": f"{len(sizes):,}, {document['partition']['kind']}, with {sizes.min():,} to "
            f"{sizes.max():,} samples (median {np.median(sizes):,.0f}); {cohort}",
            "model": f"{document['model']['name']}: {layout.parameters.size:,} trainable "
            f"parameters, {str(layout.dtype).removeprefix('torch.')}",
            "local work": f"{client.optimizer}, rate {client.lr:g}, batch {client.batch_size}, "
            f"epochs {client.epochs:g}",
            "strategy": document["strategy"]["name"] + (f": {options}" if options else ""),
            **self.notes,
        }

    def _data_in_words(self) -> str:
        spec = self.spec
        if spec.kind == "objective":
            return f"an analytic objective, dimension {spec.outputs}"
        splits = {"training": self.setup.data.samples, **self.coordinator.evaluator.held_out}
        counts = ", ".join(f"{len(samples):,} {name}" for name, samples in splits.items())
        task = f"{len(spec.classes)} classes" if spec.classes else "regression"
        return f"{counts}; inputs {'x'.join(map(str, spec.input_shape))}, {task}"


def _guards(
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


def _rehearse(setup: NodeSetup, coordinator: Coordinator, initial: ServerState) -> None:
    """Take one step on one client, so that a stage can refuse the strategy before the run."""
    client = np.array([np.flatnonzero(setup.data.sizes)[0]])
    server = replace(coordinator.view(initial), clients=torch.from_numpy(client))
    with blame_input("strategy.name: a trial step failed", "Correct it."), seeded(0, "rehearsal"):
        broadcast, assignment = coordinator.instructions(server, initial)
        node = Node(
            replace(setup, data=setup.data.share(client), backend="loop"), torch.device("cpu")
        )
        node.train(broadcast, replace(assignment, epochs=np.zeros(1)))
