"""A scenario's protection, as the least that its devices will accept."""

import math
import tomllib
from collections import Counter

from fedsim.deploy.device_ledger import RoundCost, epsilon_of
from fedsim.experiments.runs.experiment import Experiment
from fedsim.federation.stages.privacy.plan import rounds_of_each
from fedsim.federation.stages.privacy.settings import PrivacySettings
from fedsim.federation.stages.secure.protocol import threshold_of
from fedsim.runtimes.superlink import apps
from fedsim.runtimes.superlink.device_settings import DeviceSettings


def with_protection_of(
    experiment: Experiment, app: apps.App, sizes: list[int], terms: DeviceSettings
) -> DeviceSettings:
    """`sizes` are the sites' numbers of samples, where they are known."""
    plan, least = experiment.plan, dict[str, object]()
    if plan.server.secure_aggregation:
        least |= {"require_secure_aggregation": True, "min_cohort": _fewest_in_a_sum(experiment)}
    stated = tomllib.loads(app.files[apps.SECTIONS].decode()).get("privacy")
    if stated and stated["noise_multiplier"] and (privacy := experiment.scenario.privacy):
        settings, rounds = PrivacySettings(**stated), int(rounds_of_each(plan).max())
        sizes = sizes or plan.federation.sizes.tolist()
        costs = {RoundCost.of(settings, plan.federation.settings, size) for size in sizes}
        spent = (epsilon_of(Counter({cost: rounds}), privacy.unit, privacy.delta) for cost in costs)
        most = math.ceil(100 * max(spent)) / 100 or None
        least |= {"max_epsilon": most, "delta": privacy.delta, "privacy_unit": privacy.unit}
    return terms.model_copy(update=least)


def _fewest_in_a_sum(experiment: Experiment) -> int:
    server, cohort = experiment.plan.server, experiment.plan.federation.cohort_size
    if server.cohorts:
        cohort = min(map(len, server.cohorts))
    elif server.sampling == "poisson" and server.clients_per_round:
        cohort = 2
    return max(threshold_of(cohort), min(server.quorum, cohort))
