"""From a scenario to an experiment whose data is on devices."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from fedsim.core.errors import InputError
from fedsim.core.randomness import Integers
from fedsim.core.storage.tensor_files import load_tensors
from fedsim.core.storage.text_files import read_text
from fedsim.data.remote import Remote
from fedsim.data.spec import DataSpec
from fedsim.deploy.server_bundle import ServerBundle
from fedsim.experiments.runs.experiment import Beginning, Experiment
from fedsim.experiments.scenario.scenario import Scenario
from fedsim.federation.server.growth import depends_on_its_clients, require_room_to_grow
from fedsim.models.constructions.models import Construction
from fedsim.runtimes.superlink import apps
from fedsim.runtimes.superlink.portable import portable, write_files
from fedsim.runtimes.superlink.shares import splits_in

_PRESUMED_SIZE = 100


def remote_of(bundle: ServerBundle, devices: int) -> Remote:
    """With presumed sizes, until the devices have said theirs."""
    spec = DataSpec.model_validate_json(read_text(bundle.app / apps.SPEC))
    remedy = "Delete it, and the devices will evaluate."
    stored = load_tensors(bundle.held_out, remedy) if bundle.held_out.exists() else {}
    return Remote(spec, splits_in(stored), presumed_sizes(devices))


def presumed_sizes(devices: int) -> Integers:
    return np.full(devices, _PRESUMED_SIZE)


def plan(scenario: Scenario, remote: Remote, beginning: Beginning | None = None) -> Experiment:
    simulated = {
        "strategy.name: pooling the data": scenario.strategy.pools_data,
        "model.name: a construction": isinstance(scenario.model, Construction),
        "adversary.kind: an adversary": scenario.document["adversary"]["kind"] != "none",
        "data.name: an analytic objective": remote.spec.kind == "objective",
    }
    for what, is_asked in simulated.items():
        if is_asked:
            raise InputError(f"{what} exists only in simulation. Choose something else.")
    if (privacy := scenario.privacy) and privacy.unit == "sample" and privacy.epsilon is not None:
        raise InputError(
            "privacy.epsilon: the noise for it depends on the devices' numbers of samples, which "
            "the server learns only after they have agreed to the noise. Set "
            "privacy.noise_multiplier, as a simulation of the scenario prints it."
        )
    if scenario.server.secure_aggregation and scenario.record is not None:
        raise InputError(
            "record: it would show the server the very updates that secure aggregation hides. "
            "Remove [record], or record in a simulation."
        )
    return Experiment.prepare(scenario, beginning, remote)


def require_open_roster(experiment: Experiment) -> None:
    scenario = experiment.scenario
    if scenario.privacy is not None and scenario.privacy.epsilon is not None:
        raise InputError(
            "--start-with: the noise for privacy.epsilon is set for a fixed roster. Set "
            "privacy.noise_multiplier in its place."
        )
    require_room_to_grow(scenario.strategy, experiment.initial)


def takes_new_samples(experiment: Experiment) -> bool:
    """DP-SGD's accounting, and some strategies' state on the server, rest on the first sizes."""
    privacy, strategy = experiment.scenario.privacy, experiment.scenario.strategy
    if privacy is not None and privacy.unit == "sample":
        return False
    if experiment.plan.requirements.is_asynchronous:  # planning anew discards the work under way
        return False
    is_weighted = experiment.plan.requirements.state_is_mean_over == "samples"
    return not (is_weighted or depends_on_its_clients(strategy, experiment.initial))


def relative_to(scenario: Scenario, folder: Path) -> Scenario:
    """With a document that still finds its files when the run folder is copied off the server."""

    def moved(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: moved(inner) for key, inner in value.items()}
        return value.removeprefix(f"{folder}/") if isinstance(value, str) else value

    return replace(scenario, document=moved(scenario.document))


def write_scenario(scenario: Scenario, path: Path) -> None:
    """With the files that it names beside it, and nothing of how it was simulated."""
    document, files = portable(scenario.document)
    del document["runtime"]
    write_files(path.parent, files | {path.name: tomli_w.dumps(document).encode()})
