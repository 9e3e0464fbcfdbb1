"""How the strategy divides the model, checked and put into words."""

import logging

from fedsim.core.errors import InputError, abridge, blame_input
from fedsim.experiments.scenario.scenario import Scenario
from fedsim.federation.plan import Plan
from fedsim.federation.strategy_kinds import sharing_of
from fedsim.training.model import Model
from fedsim.training.sharing import Sharing

logger = logging.getLogger(__name__)


def divide_model(scenario: Scenario, model: Model) -> Sharing:
    with blame_input("strategy.name: finding its parts of the model failed", "Correct it."):
        sharing = sharing_of(scenario.strategy, model)
    if sharing.frozen == frozenset(model.layout.parameters.names):
        raise InputError("strategy.name: it freezes the whole model. Leave something to train.")
    return sharing


def warn_of_division(scenario: Scenario, plan: Plan, client_parts: tuple[str, ...]) -> None:
    sharing, needs = plan.sharing, plan.requirements
    if needs.divides_model and sharing.is_whole:
        logger.warning(
            "The model has none of the layers that the strategy keeps or freezes, so all of it is "
            "shared."
        )
    if not sharing.shared.parameters.size:
        logger.warning("The clients keep all the parameters that train, so each trains alone.")
    if not client_parts and (sharing.keeps or (needs.has_personal_models and needs.shares_model)):
        shown = "the server's model" if plan.has_global_model else "training samples"
        logger.warning(
            "The metrics are only of %s. To test the clients' personal models, set "
            "partition.test_fraction = 0.25.",
            shown,
        )
    if scenario.server.evaluate_clients and client_parts and not plan.has_global_model:
        logger.warning("server.evaluate_clients has no effect: the server holds no whole model.")


def division_notes(sharing: Sharing) -> dict[str, str]:
    """Lines for the start-up summary."""
    parts = {"kept": sharing.kept, "frozen": sharing.whole.select(sharing.frozen)}
    return {
        f"{how} part": f"{part.parameters.size:,} parameters, in no message: " + abridge(names, 4)
        for how, part in parts.items()
        if (names := part.parameters.names + part.buffer_names)
    }
