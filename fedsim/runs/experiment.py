"""Everything that a scenario describes, loaded and checked before the first round."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedsim.data.dataset import load_dataset
from fedsim.data.samples import ClientData
from fedsim.data.spec import DataSpec
from fedsim.errors import blame_input
from fedsim.federation.coordinator import Coordinator, ServerState
from fedsim.federation.node import NodeSetup
from fedsim.federation.strategy import Federation
from fedsim.models.assembly import Assembled, assemble
from fedsim.scenario.scenario import Scenario
from fedsim.training.backends.choice import choose_backend


@dataclass(frozen=True)
class Experiment:
    scenario: Scenario
    spec: DataSpec
    data_checksum: str
    assembled: Assembled
    setup: NodeSetup
    coordinator: Coordinator
    initial: ServerState
    strategy_notes: dict[str, str]

    @classmethod
    def prepare(cls, scenario: Scenario, start: dict[str, Tensor] | None = None) -> "Experiment":
        """`start`, a `state_dict`, replaces the initial weights of the scenario's model."""
        scenario.runtime.check()
        data = load_dataset(scenario.data, scenario.seed, scenario.partition.client_column)
        owners, clients = scenario.partition.split(data, scenario.seed)
        scenario.server.check(clients)
        assembled = assemble(scenario.model, scenario.loss, data, scenario.seed, start)
        model, layout = assembled.model, assembled.model.layout
        if scenario.runtime.backend != "auto":
            choose_backend(scenario.runtime.backend, model, assembled.examples, on_gpu=False)

        parameters, buffers = layout.read(model.module)
        shares = ClientData.from_owners(
            data.spec.prepare(data.train, layout.dtype), owners, clients
        )
        federation = Federation(
            parameters.double(),
            torch.from_numpy(shares.sizes),
            scenario.client,
            scenario.seed,
            layout,
        )
        device = scenario.runtime.device_here()
        coordinator = Coordinator(
            federation,
            scenario.strategy,
            scenario.server,
            scenario.rounds,
            model.copy_to(device),
            {n: data.spec.prepare(s, layout.dtype).to(device) for n, s in data.held_out.items()},
        )
        with blame_input("strategy.name: setting the strategy up failed", "Correct it."):
            notes = scenario.strategy.check(federation)
            initial = coordinator.initial_state(buffers)
            scenario.strategy.client_state(parameters.clone())
        setup = NodeSetup(
            model,
            assembled.examples,
            scenario.runtime.backend,
            scenario.client,
            scenario.strategy,
            scenario.seed,
            shares,
        )
        checksum = data.checksum(owners)
        return cls(scenario, data.spec, checksum, assembled, setup, coordinator, initial, notes)

    def overview(self) -> dict[str, str]:
        """The lines of the start-up summary that do not depend on the runtime."""
        scenario, document = self.scenario, self.scenario.document
        sizes, client, server = self.setup.data.sizes, scenario.client, scenario.server
        splits = {"training": self.setup.data.samples, **self.coordinator.held_out}
        task = f"{len(self.spec.classes)} classes" if self.spec.classes else "regression"
        layout = self.assembled.model.layout
        cohort = (
            "listed cohorts" if server.cohorts else f"{server.clients_per_round or 'all'} a round"
        )
        options = ", ".join(f"{k} {v}" for k, v in document["strategy"].items() if k != "name")
        return {
            "data": f"{document['data']['name']}: "
            + ", ".join(f"{len(samples):,} {name}" for name, samples in splits.items())
            + f"; inputs {'x'.join(map(str, self.spec.input_shape))}, {task}",
            "clients": f"{len(sizes):,}, {document['partition']['kind']}, with {sizes.min():,} to "
            f"{sizes.max():,} samples (median {np.median(sizes):,.0f}); {cohort}",
            "model": f"{document['model']['name']}: {layout.parameters.size:,} trainable "
            f"parameters, {str(layout.dtype).removeprefix('torch.')}",
            "local work": f"{client.optimizer}, rate {client.lr:g}, batch {client.batch_size}, "
            f"epochs {client.epochs:g}",
            "strategy": document["strategy"]["name"] + (f": {options}" if options else ""),
            **self.strategy_notes,
        }
