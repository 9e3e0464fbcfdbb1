"""Whether a scenario can be aggregated securely."""

from fedsim.core.errors import InputError, abridge
from fedsim.federation.stages.base import Stage
from fedsim.federation.stages.context import StageContext
from fedsim.federation.stages.privacy.mechanism import Mechanism
from fedsim.federation.stages.secure.fixed_point import NARROW
from fedsim.federation.stages.secure.protocol import MOST_CLIENTS
from fedsim.federation.stages.secure.server_half import ServerHalf
from fedsim.federation.stages.secure.stage import SecureAggregation
from fedsim.federation.strategy import Strategy
from fedsim.federation.strategy_kinds import AsyncStrategy, SelectingStrategy
from fedsim.training.layout import Layout

_NOISE_DEVIATIONS = 10
_POISSON_MARGIN = 0.8  # of the most clients, which leaves five deviations


def secure_stage(context: StageContext, earlier: list[Stage]) -> Stage:
    evaluator = context.evaluator
    federation, server = evaluator.federation, evaluator.settings
    require_summable(evaluator.strategy, federation.layout)
    most = round(MOST_CLIENTS * (_POISSON_MARGIN if server.sampling == "poisson" else 1))
    if not 2 <= federation.cohort_size <= most:
        raise _refusal(f"it takes from 2 to {most} clients a round", "Set server.clients_per_round")
    if "compression" in context.sections:
        raise _refusal("masked updates cannot be compressed", "Remove [compression]")
    if server.log_clients:
        raise _refusal("it hides each client's own figures", "Leave server.log_clients out")
    for own in (stage for stage in earlier if isinstance(stage, Mechanism) and stage.on_client):
        deviation = own.noise_multiplier * own.clip_norm * float(own.scales.max())
        if _NOISE_DEVIATIONS * deviation > NARROW.largest:
            raise _refusal(
                f"the clients' noise could overflow its range of {NARROW.largest:,.0f}",
                "Lower privacy.clip_norm or the noise",
            )
    sizes = federation.sizes.numpy()
    varies = server.sampling == "poisson" and server.clients_per_round is not None
    varies = varies or bool(server.cohorts) or not sizes.all()
    cohort_size = None if varies else federation.cohort_size
    return SecureAggregation(ServerHalf(sizes, server.quorum, cohort_size))


def require_summable(strategy: Strategy, layout: Layout) -> None:
    polls = (
        isinstance(strategy, SelectingStrategy)
        and type(strategy).poll is not SelectingStrategy.poll
    )
    is_apart = strategy.own_models or isinstance(strategy, AsyncStrategy)
    if strategy.single_updates or is_apart or polls:
        raise _refusal(
            "this strategy needs single clients' messages, and the server would get only their sum",
            'Choose another, such as "fedavg", "scaffold" or "fedadmm"',
        )
    if others := [n for n in layout.integers.names if not n.endswith("num_batches_tracked")]:
        raise _refusal(
            f"the integer buffer {abridge(others)} is merged by its maximum, which no sum gives",
            "Make it a float, or register it with persistent=False",
        )


def _refusal(cause: str, remedy: str) -> InputError:
    return InputError(f"server.secure_aggregation: {cause}. {remedy}, or turn this off.")
