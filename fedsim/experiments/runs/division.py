"""How the strategy divides the model, checked and put into words."""

import logging

from fedsim.core.errors import InputError, abridge, blame_input
from fedsim.experiments.scenario.scenario import Scenario
from fedsim.federation.strategy_kinds import (
    AsyncStrategy,
    PartialStrategy,
    PersonalStrategy,
    SelectingStrategy,
    has_global_model,
    sharing_of,
)
from fedsim.training.model import Model
from fedsim.training.sharing import Sharing

logger = logging.getLogger(__name__)


def divide_model(scenario: Scenario, model: Model) -> Sharing:
    strategy = scenario.strategy
    is_async = isinstance(strategy, AsyncStrategy)
    if is_async and (isinstance(strategy, SelectingStrategy) or not strategy.single_updates):
        raise InputError(
            "strategy.name: an AsyncStrategy gets single updates, from clients that the engine "
            "chooses. Leave single_updates as it is, and do not derive from SelectingStrategy."
        )
    if strategy.own_models and (is_async or isinstance(strategy, PartialStrategy)):
        raise InputError(
            "strategy.name: own_models needs whole models and synchronous rounds. Keep each "
            "client's model in client_state instead."
        )
    with blame_input("strategy.name: finding its parts of the model failed", "Correct it."):
        sharing = sharing_of(strategy, model)
    if sharing.frozen == frozenset(model.layout.parameters.names):
        raise InputError("strategy.name: it freezes the whole model. Leave something to train.")
    if isinstance(strategy, PartialStrategy) and sharing.is_whole:
        logger.warning(
            "The model has none of the layers that the strategy keeps or freezes, so all of it is "
            "shared."
        )
    if not sharing.shared.parameters.size:
        logger.warning("The clients keep all the parameters that train, so each trains alone.")
    if not scenario.partition.fractions and (
        sharing.keeps or isinstance(strategy, PersonalStrategy)
    ):
        shown = "the server's model" if has_global_model(strategy, sharing) else "training samples"
        logger.warning(
            "The metrics are only of %s. To test the clients' personal models, set "
            "partition.test_fraction = 0.25.",
            shown,
        )
    if (
        scenario.server.evaluate_clients
        and scenario.partition.fractions
        and not has_global_model(strategy, sharing)
    ):
        logger.warning("server.evaluate_clients has no effect: the server holds no whole model.")
    return sharing


def division_notes(sharing: Sharing) -> dict[str, str]:
    """Lines for the start-up summary."""
    parts = {"kept": sharing.kept, "frozen": sharing.whole.select(sharing.frozen)}
    return {
        f"{how} part": f"{part.parameters.size:,} parameters, in no message: " + abridge(names, 4)
        for how, part in parts.items()
        if (names := part.parameters.names + part.buffer_names)
    }
