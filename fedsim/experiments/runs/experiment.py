"""Everything that a scenario describes, loaded and checked before the first round.

The data, the model and the federation are prepared in turn.
"""

import logging
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from fedsim.core import user_code
from fedsim.core.errors import InputError, blame_input
from fedsim.core.limits import within_memory
from fedsim.core.named_sets import SERVER
from fedsim.core.randomness import Integers, seeded
from fedsim.data.augmentation import Augmentation
from fedsim.data.client_splits import hold_out_by_client, with_supplied_parts
from fedsim.data.dataset import Dataset, fitted, read_dataset, with_test_sets
from fedsim.data.feature_skew import FeatureSkew
from fedsim.data.partitions import Column
from fedsim.data.remote import Remote
from fedsim.data.reuse import reused
from fedsim.data.samples import ClientData, SampleStore
from fedsim.data.spec import DataSpec
from fedsim.experiments.runs import private_runs
from fedsim.experiments.runs.division import divide_model, division_notes, warn_of_division
from fedsim.experiments.runs.fingerprints import Fingerprints
from fedsim.experiments.runs.footprint import require_room_for_training
from fedsim.experiments.runs.pipeline import build_scheduler, stages_of
from fedsim.experiments.runs.tensorboard import require_tensorboard
from fedsim.experiments.runs.warm_start import (
    earlier_spec,
    earlier_weights,
    require_weights_reach_nodes,
)
from fedsim.experiments.scenario.scenario import Scenario
from fedsim.experiments.scenario.unused import unused_option_notices
from fedsim.federation.conflicts import refuse_conflicts
from fedsim.federation.node.setup import NodeSetup
from fedsim.federation.plan import Plan
from fedsim.federation.requirements import Requirements
from fedsim.federation.server.best_round import BestRound
from fedsim.federation.server.coordinator import Coordinator
from fedsim.federation.server.evaluator import Evaluator
from fedsim.federation.server.own_samples import OwnSamples
from fedsim.federation.server.state import ServerState
from fedsim.federation.server.whole_set_metrics import WholeSetMetrics
from fedsim.federation.strategy import Federation
from fedsim.federation.trial_round import run_trial_round
from fedsim.models.assembly import Assembled, assemble
from fedsim.models.stored_weights import StoredWeights
from fedsim.runtimes.superlink.apps import Blueprint
from fedsim.training.backends.choice import Chooser
from fedsim.training.backends.private.mechanism import DPSGD
from fedsim.training.noise import NoiseSource
from fedsim.training.sharing import Sharing

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Beginning:
    """What a stored run settled when it began, and so must go on with."""

    weights: StoredWeights
    spec: DataSpec
    fits_in_public: bool
    """Whether, if the run is private, it kept the clients' samples out of `spec`."""
    noise_multiplier: float | None = None
    """What its ledger has charged for, which another accountant might not arrive at exactly."""


@dataclass(frozen=True)
class Experiment:
    scenario: Scenario
    data_checksum: str
    assembled: Assembled
    setup: NodeSetup
    coordinator: Coordinator
    initial: ServerState
    notes: dict[str, str]
    """Lines for the start-up summary."""
    fingerprints: Fingerprints
    sites: tuple[str, ...]
    """Each client's name, where a column of the data decides the clients."""
    has_begun: bool

    @property
    def plan(self) -> Plan:
        return self.coordinator.plan

    @property
    def spec(self) -> DataSpec:
        return self.plan.spec

    @property
    def blueprint(self) -> Blueprint:
        scenario, holds_out = self.scenario, not self.coordinator.evaluator.held_out
        return Blueprint(scenario.document, scenario.keys_at_default(), self.spec, holds_out)

    @classmethod
    def prepare(
        cls,
        scenario: Scenario,
        beginning: Beginning | None = None,
        remote: Remote | None = None,
        noise_key: str | None = None,
    ) -> "Experiment":
        """With `remote` no data is read, and the clients of `setup` hold made-up samples."""
        fingerprints = Fingerprints.of(scenario.document)  # before a long load leaves time to edit
        noise = private_runs.noise_source(scenario, remote is not None, noise_key)
        scenario.runtime.check()
        if remote is not None:
            _refuse_on_devices(scenario)
        if scenario.runtime.tensorboard:
            require_tensorboard()
        if beginning is None:  # a run that an earlier release began may go on
            private_runs.refuse_what_bypasses_the_noise(scenario)
        with within_memory("This scenario", "Use less data, fewer clients or a smaller model."):
            data, owners, clients = _prepare_data(scenario, beginning, remote)
            checksum = "" if remote else data.checksum(owners)
            scenario.server.check(clients)
            assembled = _prepare_model(scenario, data, beginning)
            data = replace(data, spec=assembled.spec)
            plan = _plan(scenario, assembled, data, owners, clients, remote, noise)
            if beginning is not None:
                plan = replace(plan, settled_noise=beginning.noise_multiplier)
            evaluator = _evaluator(scenario, plan, assembled, data)
            if beginning is None:
                private_runs.require_source_of_buffers(scenario, evaluator)
            coordinator, setup = _server_and_node(scenario, plan, assembled, evaluator)
            with blame_input("strategy.name: setting the strategy up failed", "Correct it."):
                notes = coordinator.calls.check() | assembled.notes() | division_notes(plan.sharing)
                _, buffers = plan.sharing.shared.read(assembled.model.with_loss)
                initial = coordinator.calls.initial_state(buffers)
            setup = _after_trial_round(setup, coordinator, initial)
        _warn_of_unused_settings(scenario, setup)
        has_sites = isinstance(scenario.partition, Column) and not plan.requirements.pools_data
        return cls(
            scenario=scenario,
            data_checksum=checksum,
            assembled=assembled,
            setup=setup,
            coordinator=coordinator,
            initial=initial,
            notes=notes | _further_notes(scenario, coordinator),
            fingerprints=fingerprints,
            sites=data.group_names if has_sites else (),
            has_begun=beginning is not None,
        )


def split_data(
    scenario: Scenario, spec: DataSpec | None = None, fits_in_public: bool = True
) -> tuple[Dataset, Integers, int]:
    """The data, the owner of each training sample, and the number of clients.

    A given `spec` is only applied, as is that of `model.start_from`. Otherwise one is fitted, on
    no test sample.
    """
    if spec is None and scenario.model.start_from is not None:
        spec = earlier_spec(scenario.model.start_from)
        try:
            return split_data(scenario, spec, fits_in_public)
        except InputError as error:
            raise InputError(f"{error} (The data is read as in model.start_from.)") from error
    is_private = scenario.privacy is not None and scenario.privacy.adds_noise and fits_in_public
    source, wanted = scenario.data, scenario.wanted_of_data()
    wanted = replace(wanted, spec=spec, is_private=is_private)
    read = partial(read_dataset, source, wanted)
    # A user's function may give other data when it is asked again, which a sweep must find out.
    data = read() if user_code.has_run() else reused("data", read, (source, wanted))
    owners, clients = scenario.partition.split(data, scenario.seed)
    if len(rows := np.flatnonzero(owners >= 0)) < len(owners):
        logger.warning("The partition leaves %s samples unused.", f"{len(owners) - len(rows):,}")
        data, owners = replace(data, train=data.train[rows], groups=None), owners[rows]
    fractions = scenario.partition.fractions
    data, owners = hold_out_by_client(data, owners, clients, fractions, scenario.seed)
    data = reused("fitted", partial(fitted, data, source, wanted), (source, wanted), data)
    data = scenario.partition.shifted(data, owners, scenario.seed)
    if data.held_owners:
        # A private run publishes what it fits on the server's samples, so those can be no client's.
        are_named = isinstance(scenario.partition, Column) and scenario.privacy is None
        splits = data.held_owners.keys() - fractions.keys() if are_named else ()
        data = with_supplied_parts(data, owners, clients, splits)
    return *scenario.selection.apply(data, owners, scenario.seed), clients


def _refuse_on_devices(scenario: Scenario) -> None:
    if scenario.model.start_from is not None:
        raise InputError(
            "model.start_from: a server's bundle does not carry that run. Leave it out, and load "
            "the weights in a model function of your own."
        )
    if isinstance(scenario.partition, FeatureSkew):
        raise InputError(
            "partition.kind: feature skew exists only in simulation. Choose another partition."
        )
    if scenario.data.server_fraction:
        raise InputError(
            "data.server_fraction: real devices give the server none of their samples. Leave it "
            'out, and return the server\'s own as "server" from a data function.'
        )


def _prepare_data(
    scenario: Scenario, beginning: Beginning | None, remote: Remote | None
) -> tuple[Dataset, Integers, int]:
    if remote is not None:
        return remote.stand_in()
    if beginning is None:
        return split_data(scenario)
    return split_data(scenario, beginning.spec, beginning.fits_in_public)


def _prepare_model(scenario: Scenario, data: Dataset, beginning: Beginning | None) -> Assembled:
    start, source = None if beginning is None else beginning.weights, scenario.model
    earlier = None
    if source.start_from is not None and beginning is None:
        earlier = earlier_weights(source.start_from, scenario.document)
    assembled = assemble(source, scenario.loss, data, scenario.seed, start, earlier)
    if source.start_from is not None:
        require_weights_reach_nodes(assembled.model.module, scenario.runtime)
    assembled.model.evaluation_batch_size = scenario.client.evaluation_batch_size
    if (wanted := scenario.runtime.backend) != "auto":  # refused now, before any worker starts
        by_sample = scenario.privacy is not None and scenario.privacy.unit == "sample"
        dp_sgd = DPSGD(1, 0) if by_sample else None
        Chooser(assembled.model, assembled.examples, scenario.client, dp_sgd).choose(wanted)
    return assembled


def _scaled(data: Dataset, split: str, raw: SampleStore, dtype: torch.dtype) -> SampleStore:
    return reused(split, partial(data.spec.prepare, raw, dtype), (data.spec, dtype), raw)


def _client_parts(scenario: Scenario, data: Dataset) -> tuple[str, ...]:
    """The splits of which the clients have their own. Devices hold theirs out themselves."""
    return tuple(sorted({*scenario.partition.fractions, *data.by_client}))


def _plan(
    scenario: Scenario,
    assembled: Assembled,
    data: Dataset,
    owners: Integers,
    clients: int,
    remote: Remote | None,
    noise: NoiseSource,
) -> Plan:
    model, needs, server = assembled.model, Requirements.of(scenario.strategy), scenario.server
    samples = _scaled(data, "train", data.train, model.layout.dtype)
    byzantine = scenario.adversary.controlled(clients, scenario.seed)
    samples = byzantine.poison(samples, owners, data.spec)
    if not needs.samples_cohorts:
        server = server.model_copy(update={"cohorts": None})
    if needs.pools_data:
        owners, clients, server = np.zeros_like(owners), 1, server.for_one_client()
    parts = {} if needs.pools_data else data.prepared_parts(model.layout.dtype)
    shares = replace(ClientData.from_owners(samples, owners, clients), held_out=parts)
    sharing = divide_model(scenario, model)
    federation = Federation(
        start=sharing.shared.read(model.with_loss)[0].double(),
        sizes=torch.from_numpy(shares.sizes if remote is None else remote.sizes),
        cohort_size=server.cohort_size(clients),
        settings=scenario.client,
        seed=scenario.seed,
        layout=sharing.shared,
        _model=model,
    )
    plan = Plan(
        federation=federation,
        strategy=scenario.strategy,
        server=server,
        rounds=scenario.rounds,
        sharing=sharing,
        spec=data.spec,
        is_spec_public=data.is_private,
        data=shares,
        on_devices=remote is not None,
        sections=scenario.sections,
        noise=noise,
        server_samples=_server_samples(scenario, assembled, data, sharing),
    )
    refuse_conflicts(plan)
    warn_of_division(scenario, plan, _client_parts(scenario, data))
    require_room_for_training(scenario, federation, model.traits.bytes_per_example)
    return plan


def _server_samples(
    scenario: Scenario, assembled: Assembled, data: Dataset, sharing: Sharing
) -> OwnSamples | None:
    if SERVER not in data.held_out:
        return None
    model, device = assembled.model, scenario.runtime.server_device()
    return OwnSamples(
        samples=_scaled(data, SERVER, data.held_out[SERVER], model.layout.dtype).to(device),
        device=device,
        model=model,
        sharing=sharing,
        settings=scenario.client,
        augmentation=_augmentation(scenario, assembled),
        seed=scenario.seed,
    )


def _augmentation(scenario: Scenario, assembled: Assembled) -> Augmentation | None:
    return Augmentation.of(scenario.data.augment, assembled.spec, assembled.examples.whole())


def _evaluator(scenario: Scenario, plan: Plan, assembled: Assembled, data: Dataset) -> Evaluator:
    model, device = assembled.model, scenario.runtime.server_device()
    dtype, given = model.layout.dtype, (model, assembled.examples, scenario.client)
    scaled = {
        split: _scaled(data, split, raw, dtype)
        for split, raw in data.held_out.items()
        if split != SERVER
    }
    attacked = scenario.adversary.test_sets(scaled.get("test"), data.spec)
    scaled = with_test_sets(scaled, attacked, "adversary.kind")
    held_out = {split: samples.to(device) for split, samples in scaled.items()}
    return Evaluator(
        plan=plan,
        backend=Chooser(*given).for_evaluation(scenario.runtime.backend, device),
        held_out=held_out,
        client_parts=_client_parts(scenario, data),
        pooled_parts=data.prepared_parts(dtype) if plan.requirements.pools_data else {},
        whole_set_metrics=_whole_set_metrics(scenario, assembled, held_out, plan.has_global_model),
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


def _server_and_node(
    scenario: Scenario, plan: Plan, assembled: Assembled, evaluator: Evaluator
) -> tuple[Coordinator, NodeSetup]:
    scheduler, stages = build_scheduler(scenario, plan), stages_of(scenario)
    halves = {name: stage.server_half(plan, scheduler, evaluator) for name, stage in stages.items()}
    setup = NodeSetup(
        model=assembled.model,
        examples=assembled.examples,
        backend=scenario.runtime.backend,
        settings=scenario.client,
        strategy=scenario.strategy,
        stages=stages,
        terms={name: half.terms(None) for name, half in halves.items()},
        seed=scenario.seed,
        population=len(plan.federation.sizes),
        noise=plan.noise,
        evaluates=evaluator.reads_client_data,
        data=plan.data,
        cohort_size=plan.federation.cohort_size,
        state_bytes=scenario.runtime.state_megabytes * 2**20,
        augmentation=_augmentation(scenario, assembled),
    )
    best_round = _best_round(assembled, evaluator)
    return Coordinator(plan, scheduler, tuple(halves.values()), evaluator, best_round), setup


def _best_round(assembled: Assembled, evaluator: Evaluator) -> BestRound | None:
    if not evaluator.plan.server.watches_validation:
        return None
    model = assembled.model.copy_to(assembled.model.device)
    with seeded(0, "probe"):
        measures = model.task.metrics(model.score(*model.read(), assembled.examples))
    return BestRound.of(evaluator, list(measures))


def _after_trial_round(
    setup: NodeSetup, coordinator: Coordinator, initial: ServerState
) -> NodeSetup:
    """A stage may refuse the strategy, or adapt its terms to it."""
    if not setup.stages.keys() - {"adversary"}:
        return setup
    with blame_input("strategy.name: a trial step failed", "Correct it."):
        trial = run_trial_round(setup, coordinator, initial)
    halves = zip(setup.stages, coordinator.halves, strict=True)
    return replace(setup, terms={name: half.terms(trial) for name, half in halves})


def _warn_of_unused_settings(scenario: Scenario, setup: NodeSetup) -> None:
    if scenario.client.autocast and setup.model.layout.dtype == torch.float64:
        logger.warning("client.autocast has no effect: it leaves a float64 model as it is.")
    if scenario.compression is not None and "compression" not in setup.stages:
        logger.warning("[compression] has no effect: under this strategy nothing is sent.")
    if not setup.client_state():
        reasons = {"state_megabytes": "the clients keep no state between rounds"}
        for notice in unused_option_notices("runtime.", scenario.runtime, reasons).values():
            logger.warning("%s", notice)


def _further_notes(scenario: Scenario, coordinator: Coordinator) -> dict[str, str]:
    notes = {name: line for half in coordinator.halves for name, line in half.notes().items()}
    notes |= coordinator.scheduler.notes()
    notes |= coordinator.best_round.notes() if coordinator.best_round else {}
    if scenario.model.start_from is not None:
        notes["starts from"] = str(scenario.model.start_from)
    if given := scenario.data.augment:
        listed = [given] if isinstance(given, str) else given
        notes["augmentation"] = ", ".join(e if isinstance(e, str) else e["name"] for e in listed)
    if coordinator.plan.on_devices:
        notes |= {"devices": "real ones, so [devices] is not used"} if scenario.devices else {}
    elif coordinator.plan.server.deadline and "devices" not in notes:
        notes["deadline"] = "not used: a simulation has a clock only with [devices]"
    return notes
