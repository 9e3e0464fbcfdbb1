"""What a run will need of memory and disk, at the least, judged before it allocates them."""

from pathlib import Path

from fedsim.core import limits
from fedsim.core.storage.disk_space import scratch_root
from fedsim.experiments.scenario.scenario import Scenario
from fedsim.federation.node.setup import NodeSetup
from fedsim.federation.stages.adversary.colluding import Colluding
from fedsim.federation.strategy import Federation

# Single updates stand in the node's accumulator, in its message and with the server at once.
_COPIES_OF_A_COHORT = 4
# The initial models, the present ones, and a checkpoint's bytes.
_COPIES_OF_OWN_MODELS = 3


def require_room_for_training(scenario: Scenario, federation: Federation, example: int) -> None:
    """`example` is the bytes that a backward pass keeps for one."""
    strategy, model = scenario.strategy, len(federation.start) * federation.layout.dtype.itemsize
    singles = strategy.single_updates or isinstance(scenario.adversary, Colluding)
    own = _COPIES_OF_OWN_MODELS * len(federation.sizes) * model * strategy.own_models
    limits.require_memory(
        own + _COPIES_OF_A_COHORT * federation.cohort_size * model * singles,
        "strategy.name: holding each client's own model or update",
        "Use fewer clients, fewer a round, or a smaller model.",
    )
    if (
        scenario.document["runtime"]["kind"] == "local"
        and scenario.runtime.server_device().type == "cpu"
    ):
        batch = int(scenario.client.batch_sizes(federation.sizes.numpy()).max())
        limits.require_memory(
            batch * example, f"client.batch_size: a batch of {batch:,} samples", "Lower it."
        )


def require_room_for_state(
    scenario: Scenario, federation: Federation, setup: NodeSetup, folder: Path
) -> None:
    population = len(federation.sizes)
    met = population * (1 - (1 - federation.cohort_size / population) ** scenario.rounds)
    state = met * sum(value.nbytes for value in setup.client_state().values())
    what, remedy = "strategy.name: the clients' state", "Use fewer clients or a smaller model"
    limits.require_disk(state, folder, what, f"{remedy}, make room, or give another --out.")
    if scenario.document["runtime"]["kind"] == "local":
        spilled, scratch = state - setup.state_bytes, scratch_root()
        limits.require_disk(spilled, scratch, what, f"{remedy}, or set TMPDIR.")
