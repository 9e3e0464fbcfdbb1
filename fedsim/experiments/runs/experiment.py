"""Everything that a scenario describes, loaded and checked before the first round."""

import logging
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from fedsim.core import user_code
from fedsim.core.errors import blame_input
from fedsim.core.limits import within_memory
from fedsim.core.noise import NoiseSource
from fedsim.core.randomness import Integers
from fedsim.core.storage.formats import FORMAT
from fedsim.data.augmentation import Augmentation
from fedsim.data.client_splits import hold_out_by_client
from fedsim.data.dataset import Dataset, load_dataset
from fedsim.data.partitions import Column
from fedsim.data.remote import Remote
from fedsim.data.reuse import reused
from fedsim.data.samples import ClientData, SampleStore
from fedsim.data.spec import DataSpec
from fedsim.experiments.runs import private_runs
from fedsim.experiments.runs.division import divide_model, division_notes
from fedsim.experiments.runs.earlier_defaults import fits_in_public, with_defaults_of
from fedsim.experiments.runs.fingerprints import Fingerprints
from fedsim.experiments.runs.footprint import require_room_for_training
from fedsim.experiments.runs.pipeline import build_scheduler, build_stages
from fedsim.experiments.runs.tensorboard import require_tensorboard
from fedsim.experiments.scenario.scenario import Scenario
from fedsim.experiments.scenario.sections import SECTIONS
from fedsim.experiments.scenario.unused import unused_option_notices
from fedsim.federation.node.setup import NodeSetup
from fedsim.federation.server.coordinator import Coordinator
from fedsim.federation.server.evaluator import Evaluator
from fedsim.federation.server.state import ServerState
from fedsim.federation.server.whole_set_metrics import WholeSetMetrics
from fedsim.federation.stages.context import StageContext
from fedsim.federation.strategy import Federation
from fedsim.federation.strategy_kinds import AsyncStrategy, SelectingStrategy, has_global_model
from fedsim.federation.trial_round import run_trial_round
from fedsim.models.assembly import Assembled, assemble
from fedsim.models.stored_weights import StoredWeights
from fedsim.runtimes.superlink.apps import Blueprint
from fedsim.training.backends.choice import choose_backend, evaluation_backend
from fedsim.training.backends.private.choice import choose_private_backend
from fedsim.training.backends.private.mechanism import DPSGD

logger = logging.getLogger(__name__)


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
    remote: Remote | None
    format: int
    """That of the run folder. A run that began under an older one keeps its random streams."""
    fingerprints: Fingerprints
    noise: NoiseSource
    sites: tuple[str, ...]
    """Each client's name, where a column of the data decides the clients."""

    @property
    def blueprint(self) -> Blueprint:
        evaluator = self.coordinator.evaluator
        return Blueprint(
            self.scenario.document, self.spec, evaluator.reads_client_data, not evaluator.held_out
        )

    @classmethod
    def prepare(
        cls,
        scenario: Scenario,
        start: StoredWeights | None = None,
        remote: Remote | None = None,
        *,
        format: int = FORMAT,
        noise_key: str | None = None,
    ) -> "Experiment":
        """`start` replaces the initial weights of the scenario's model.

        With `remote` no data is read, and the clients of `setup` hold made-up samples.
        """
        scenario = with_defaults_of(format, scenario)
        noise = private_runs.noise_source(scenario, remote is not None, noise_key)
        with within_memory("This scenario", "Use less data, fewer clients or a smaller model."):
            return cls._prepare(scenario, start, remote, format, noise)

    @classmethod
    def _prepare(
        cls,
        scenario: Scenario,
        start: StoredWeights | None,
        remote: Remote | None,
        format: int,
        noise: NoiseSource,
    ) -> "Experiment":
        fingerprints = Fingerprints.of(scenario.document)  # before a long load leaves time to edit
        scenario.runtime.check()
        if start is None:  # a run that an earlier release began may go on
            private_runs.refuse_what_bypasses_the_noise(scenario)
        if scenario.runtime.tensorboard:
            require_tensorboard()
        data, owners, clients = (
            split_data(scenario, format) if remote is None else remote.stand_in()
        )
        checksum = data.checksum(owners) if remote is None else ""
        scenario.server.check(clients)
        assembled = assemble(scenario.model, scenario.loss, data, scenario.seed, start, format)
        data = replace(data, spec=assembled.spec)
        model, layout = assembled.model, assembled.model.layout
        model.evaluation_batch_size = scenario.client.evaluation_batch_size
        augmentation = Augmentation.of(scenario.data.augment, data.spec, assembled.examples.whole())
        if (wanted := scenario.runtime.backend) != "auto":
            if scenario.privacy is not None and scenario.privacy.unit == "sample":
                choose_private_backend(
                    wanted, model, assembled.examples, scenario.client, DPSGD(1, 0)
                )
            else:
                choose_backend(wanted, model, assembled.examples, scenario.client)

        byzantine = scenario.adversary.controlled(clients, scenario.seed)

        def prepared(split: str, raw: SampleStore) -> SampleStore:
            settings = data.spec, layout.dtype
            return reused(split, partial(data.spec.prepare, raw, layout.dtype), settings, raw)

        samples = byzantine.poison(prepared("train", data.train), owners, data.spec)
        server, parts = scenario.server, data.prepared_parts(layout.dtype)
        pooled: dict[str, ClientData] = {}
        if isinstance(scenario.strategy, AsyncStrategy | SelectingStrategy):
            server = server.model_copy(update={"cohorts": None})
        if scenario.strategy.pools_data:
            owners, clients, server = np.zeros_like(owners), 1, server.for_one_client()
            parts, pooled = pooled, parts
        shares = replace(ClientData.from_owners(samples, owners, clients), held_out=parts)
        sharing = divide_model(scenario, model)
        parameters, buffers = sharing.shared.read(model.with_loss)
        federation = Federation(
            start=parameters.double(),
            sizes=torch.from_numpy(shares.sizes if remote is None else remote.sizes),
            cohort_size=server.cohort_size(clients),
            settings=scenario.client,
            seed=scenario.seed,
            layout=sharing.shared,
            _model=model,
        )
        require_room_for_training(scenario, federation, model.traits.bytes_per_example)
        device, strategy = scenario.runtime.server_device(), scenario.strategy
        held_out = {
            split: prepared(split, held).to(device) for split, held in data.held_out.items()
        }
        metrics = _whole_set_metrics(
            scenario, assembled, held_out, has_global_model(strategy, sharing)
        )
        backend = evaluation_backend(
            scenario.runtime.backend, model, assembled.examples, scenario.client, device
        )
        evaluator = Evaluator(
            *(backend, held_out, federation, strategy, server, scenario.rounds, sharing),
            client_parts=tuple(scenario.partition.fractions),
            pooled_parts=pooled,
            whole_set_metrics=metrics,
        )
        if start is None:
            private_runs.require_source_of_buffers(scenario, evaluator)
        scheduler = build_scheduler(scenario, evaluator, remote is not None, noise)
        sections = {name: getattr(scenario, name, None) for name in SECTIONS}
        present = {name: section for name, section in sections.items() if section is not None}
        context = StageContext(
            evaluator=evaluator,
            scheduler=scheduler,
            spec=data.spec,
            is_spec_public=remote is None and fits_in_public(format, scenario),
            data=shares,
            on_devices=remote is not None,
            sections=present,
            noise=noise,
        )
        requested = build_stages(context)
        if byzantine.stages:
            updates = (
                strategy.buffer_size
                if isinstance(strategy, AsyncStrategy)
                else federation.cohort_size
            )
            byzantine.check(updates, requested)
        stages = (*([] if strategy.pools_data else byzantine.stages), *requested)
        coordinator = Coordinator(federation, strategy, scheduler, stages, evaluator)
        with blame_input("strategy.name: setting the strategy up failed", "Correct it."):
            notes = coordinator.calls.check() | assembled.notes() | division_notes(sharing)
            initial = coordinator.initial_state(buffers)
        setup = NodeSetup(
            model=model,
            examples=assembled.examples,
            backend=scenario.runtime.backend,
            settings=scenario.client,
            strategy=scenario.strategy,
            stages=stages,
            seed=scenario.seed,
            data=shares,
            state_bytes=scenario.runtime.state_megabytes * 2**20,
            format=format,
            augmentation=augmentation,
        )
        if scenario.client.autocast and layout.dtype == torch.float64:
            logger.warning("client.autocast has no effect: it leaves a float64 model as it is.")
        if requested:  # a stage may refuse the strategy, or adapt to it
            with blame_input("strategy.name: a trial step failed", "Correct it."):
                trial = run_trial_round(setup, coordinator, initial)
            stages = tuple(stage.adapted(trial) for stage in stages)
            setup, coordinator = replace(setup, stages=stages), replace(coordinator, stages=stages)
        if not setup.client_state():
            reasons = {"state_megabytes": "the clients keep no state between rounds"}
            for notice in unused_option_notices("runtime.", scenario.runtime, reasons).values():
                logger.warning("%s", notice)
        for stage in stages:
            notes |= stage.notes()
        notes |= scheduler.notes()
        if augmentation is not None:
            given = scenario.data.augment
            listed = [given] if isinstance(given, str) else given or []
            notes["augmentation"] = ", ".join(
                e if isinstance(e, str) else e["name"] for e in listed
            )
        if scenario.devices is not None and remote is not None:
            notes["devices"] = "real ones, so [devices] is not used"
        if server.deadline and "devices" not in notes and remote is None:
            notes["deadline"] = "not used: a simulation has a clock only with [devices]"
        has_sites = isinstance(scenario.partition, Column) and not strategy.pools_data
        return cls(
            scenario,
            data.spec,
            checksum,
            assembled,
            setup,
            coordinator,
            initial,
            notes,
            remote,
            format,
            fingerprints,
            noise,
            data.group_names if has_sites else (),
        )


def _whole_set_metrics(
    scenario: Scenario, assembled: Assembled, held_out: dict[str, SampleStore], has_model: bool
) -> WholeSetMetrics | None:
    if not scenario.model.metrics:
        return None
    if not (held_out and has_model):
        lacking = "test samples" if has_model else "model of its own"
        logger.warning("model.metrics has no effect: the server holds no %s.", lacking)
        return None
    metrics = WholeSetMetrics.of(scenario.model.metrics, assembled.model.task, assembled.spec)
    metrics.check(assembled.model.copy_to(assembled.model.device), max(held_out.values(), key=len))
    return metrics


def split_data(scenario: Scenario, format: int = FORMAT) -> tuple[Dataset, Integers, int]:
    """The data, the owner of each training sample, and the number of clients."""
    wanted = replace(scenario.wanted_of_data(format), is_private=fits_in_public(format, scenario))
    given = scenario.data, wanted
    load = partial(load_dataset, *given)
    # A user's function may give other data when it is asked again, which a sweep must find out.
    data = load() if user_code.has_run() else reused("data", load, given)
    owners, clients = scenario.partition.split(data, scenario.seed)
    if len(rows := np.flatnonzero(owners >= 0)) < len(owners):
        logger.warning("The partition leaves %s samples unused.", f"{len(owners) - len(rows):,}")
        data, owners = replace(data, train=data.train[rows], groups=None), owners[rows]
    fractions = scenario.partition.fractions
    data, owners = hold_out_by_client(data, owners, clients, fractions, scenario.seed)
    return *scenario.selection.apply(data, owners, scenario.seed), clients
