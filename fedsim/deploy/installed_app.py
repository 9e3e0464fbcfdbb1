"""A trusted app, unpacked on a device, and the node that it makes of the device's data."""

import tomllib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from fedsim.core.errors import InputError, RefusalError
from fedsim.core.randomness import Integers
from fedsim.data.augmentation import Augmentation
from fedsim.data.client_splits import hold_out_by_client
from fedsim.data.dataset import fitted, read_dataset
from fedsim.data.samples import ClientData, SampleStore
from fedsim.data.source import Wanted
from fedsim.data.spec import DataSpec
from fedsim.deploy.run_rows import Splits
from fedsim.experiments.runs.experiment import split_data
from fedsim.experiments.runs.pipeline import stages_of
from fedsim.experiments.scenario.draft import Draft
from fedsim.experiments.scenario.scenario import Scenario, check_scenario
from fedsim.federation.node.setup import NodeSetup
from fedsim.federation.settings import ServerSettings
from fedsim.federation.stages.compression.codecs import codec_of
from fedsim.models.assembly import assemble_without_data
from fedsim.runtimes.superlink import apps, shares
from fedsim.runtimes.superlink.device_settings import DeviceSettings
from fedsim.runtimes.superlink.enrolment import Enrolment, frozen_checksum
from fedsim.runtimes.superlink.portable import write_files
from fedsim.training.backends.choice import BackendName
from fedsim.training.noise import FRESH_NOISE

Choose = Callable[[Splits], Splits]
"""From all that the data has now, to what the run uses."""

# For one client, compiling such a model takes some 200 MB, and at best halves the time.
_WEIGHTS_OF_A_LARGE_MODEL = 2**19
_LEAST_PROTECTIVE_NOISE = 0.1  # below it, one release alone has an epsilon above 50


@dataclass(frozen=True)
class InstalledApp:
    digest: str
    scenario: Scenario
    spec: DataSpec
    evaluates: bool
    holds_out: bool
    data: Path
    splits_data: bool
    """Whether it is a simulated device that reads all the data, and takes its own clients'."""
    is_simulated: bool

    @classmethod
    def of(
        cls, app: apps.App, folder: Path, data: Path, simulated: dict[str, Any]
    ) -> "InstalledApp":
        write_files(folder, app.files)
        sections = tomllib.loads(app.files[apps.SECTIONS].decode())
        device = sections.pop("device")
        if own := sections.get("data"):
            own.pop("train_size", None)
            own.pop("vocabulary", None)
            own |= {"path": str(data)} if "path" in own else {}
            own |= {} if device["holds_out"] else {"test_fraction": 0, "validation_fraction": 0}
        scenario = check_scenario(Draft(sections | simulated, "app", folder / apps.SECTIONS), {})
        spec = DataSpec.model_validate_json(app.files[apps.SPEC])
        return cls(
            app.digest,
            scenario,
            spec,
            device["evaluates"],
            device["holds_out"],
            data,
            splits_data="partition" in simulated,
            is_simulated=bool(simulated),
        )

    def samples(
        self, clients: Integers, seed: int, dtype: torch.dtype, choose: Choose = dict
    ) -> tuple[ClientData, Splits]:
        """The device's training samples and those that it holds out, as the model sees them."""
        if self.splits_data:
            return self._simulated_share(clients, dtype), {}
        if not self.data.exists():
            raise InputError(
                f"There is no {self.data}. Put the data there, or set `data` in device.toml."
            )
        if self.data.name == shares.SHARE:
            share, held_out = self._share(clients)
            held_out = {name: held.cast(dtype) for name, held in held_out.items()}
            if self.is_simulated:
                return share, held_out
            return _of_one_client(choose(_splits(share.samples, held_out, share.held_out)), clients)
        wanted = Wanted(seed, spec=self.spec, tokenizer=self.scenario.model.tokenizer())
        data = read_dataset(self.scenario.data, wanted)
        owners, fractions = np.zeros(len(data.train), np.int64), self.scenario.partition.fractions
        data, _ = hold_out_by_client(data, owners, 1, fractions, seed)
        data = fitted(data, self.scenario.data, wanted)
        splits = choose(
            _splits(data.train, data.held_out if self.holds_out else {}, data.by_client)
        )
        data = replace(data, train=splits["train"], groups=None)
        data, _ = self.scenario.selection.apply(data, np.zeros(len(data.train), np.int64), seed)
        splits["train"] = data.train
        return _of_one_client({n: self.spec.prepare(s, dtype) for n, s in splits.items()}, clients)

    def _share(self, clients: Integers) -> tuple[ClientData, Splits]:
        share, held_out = shares.load_share(self.data, clients)
        if share.samples.in_memory().inputs.shape[1:] != self.spec.input_shape:
            raise InputError(f"{self.data} is a share of other data. Copy this federation's here.")
        if (
            share.held_out.keys() != self.scenario.partition.fractions.keys()
            and not self.scenario.strategy.pools_data
            and not self.is_simulated  # its share was dealt for this very run
        ):
            raise InputError(
                f"{self.data} was split with other partition fractions than the app has. Run "
                "`fedsim deploy init --split` again."
            )
        return share, held_out

    @property
    def _own_noise(self) -> float:
        privacy = self.scenario.privacy
        return (privacy.noise_multiplier or 0) if privacy and privacy.noise_at == "client" else 0

    def _backend(self, settings: DeviceSettings, weights: int) -> BackendName | Literal["auto"]:
        if settings.simulated:
            return self.scenario.runtime.backend
        privacy, is_on_cpu = self.scenario.privacy, settings.device_here().type == "cpu"
        is_plain = is_on_cpu and (privacy is None or privacy.unit != "sample")
        is_large = weights >= _WEIGHTS_OF_A_LARGE_MODEL
        return "loop" if settings.save_memory and is_plain and is_large else "auto"

    def _simulated_share(self, clients: Integers, dtype: torch.dtype) -> ClientData:
        data, owners, population = split_data(self.scenario, self.spec)
        byzantine = self.scenario.adversary.controlled(population, self.scenario.seed)
        samples = byzantine.poison(self.spec.prepare(data.train, dtype), owners, self.spec)
        if self.scenario.strategy.pools_data:
            return ClientData.from_owners(samples, np.zeros_like(owners), 1).share(clients)
        everyone = ClientData.from_owners(samples, owners, population)
        return replace(everyone, held_out=data.prepared_parts(dtype)).share(clients)

    def setup(
        self, enrolment: Enrolment, settings: DeviceSettings, folder: Path, choose: Choose
    ) -> NodeSetup:
        """`folder` is where a real device keeps this run's files."""
        terms = enrolment.terms
        scenario = replace(
            self.scenario,
            compression=None if terms.compression is None else codec_of(terms.compression),
            record=terms.record,
            server=ServerSettings(secure_aggregation=terms.secure_aggregation),
        )
        is_hidden = terms.secure_aggregation and not (scenario.record or scenario.compression)
        if settings.require_secure_aggregation and not is_hidden:
            raise RefusalError(
                "its owner requires secure aggregation. Set server.secure_aggregation = true"
            )
        assembled = assemble_without_data(scenario.model, scenario.loss, self.spec, terms.seed)
        model, example = assembled.model, assembled.examples.whole()
        model.evaluation_batch_size = terms.client.evaluation_batch_size
        if (frozen_checksum(model.module), model.layout.parameters.size) != (
            terms.frozen,
            len(enrolment.start),
        ):
            raise RefusalError(
                "it builds another model than the server. Give both the same weights"
            )
        model.write(enrolment.start, enrolment.buffers)
        data, held_out = self.samples(enrolment.clients, terms.seed, model.layout.dtype, choose)
        # A refusal depends on the data, and so would pass by the device's own noise.
        is_exempt = settings.simulated or self._own_noise >= _LEAST_PROTECTIVE_NOISE
        return NodeSetup(
            model=model,
            examples=assembled.examples,
            backend=self._backend(settings, model.layout.parameters.size),
            settings=terms.client,
            strategy=scenario.strategy,
            stages=stages_of(scenario),
            terms=enrolment.stage_terms,
            seed=terms.seed,
            population=terms.population,
            noise=terms.simulated_noise if settings.simulated else FRESH_NOISE,
            evaluates=self.evaluates,
            data=data.mapped(lambda samples: samples.cast(model.layout.dtype)),
            state_bytes=scenario.runtime.state_megabytes * 2**20,
            held_out=held_out,
            device_folder=None if settings.simulated else folder,
            min_cohort=settings.min_cohort,
            may_record_samples=settings.allow_recording_samples or settings.simulated,
            refuses_planted_weights=settings.refuse_planted_weights and not is_exempt,
            augmentation=Augmentation.of(scenario.data.augment, self.spec, example),
        )


def _splits(train: SampleStore, held_out: Splits, parts: dict[str, ClientData]) -> Splits:
    own = {shares.OWN + name: part.samples for name, part in parts.items()}
    return {"train": train} | held_out | own


def _of_one_client(splits: Splits, clients: Integers) -> tuple[ClientData, Splits]:
    def owned(samples: SampleStore) -> ClientData:
        return ClientData(samples, clients, np.array([0, len(samples)]), np.arange(len(samples)))

    train = owned(splits.pop("train"))
    own = [name for name in splits if name.startswith(shares.OWN)]
    parts = {name.removeprefix(shares.OWN): owned(splits.pop(name)) for name in own}
    return replace(train, held_out=parts), splits
