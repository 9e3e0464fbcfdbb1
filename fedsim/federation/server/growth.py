"""A federation that gains a client between two rounds."""

from dataclasses import dataclass, replace

from fedsim.core.errors import InputError
from fedsim.federation.requirements import Requirements
from fedsim.federation.server.state import ServerState
from fedsim.federation.strategy import Strategy


@dataclass(frozen=True)
class Growth:
    after_round: int
    share_of_clients: float
    share_of_samples: float
    """The earlier clients' shares of all, once the new one is counted."""

    def applied(
        self, state: ServerState, initial: ServerState, requirements: Requirements
    ) -> ServerState:
        """The new client is in its initial state, so a mean over all moves toward that."""
        if requirements.state_is_mean_over is None:
            return state
        by_samples = requirements.state_is_mean_over == "samples"
        share = self.share_of_samples if by_samples else self.share_of_clients
        means = {n: initial.strategy[n].lerp(mean, share) for n, mean in state.strategy.items()}
        return replace(state, strategy=means)


def depends_on_its_clients(strategy: Strategy, initial: ServerState) -> bool:
    """Whether the server's state may, in a way that the strategy has not declared."""
    is_mean = Requirements.of(strategy).state_is_mean_over is not None
    has_both_states = strategy.client_state(initial.model) and initial.strategy
    return bool(initial.rows or (has_both_states and not is_mean))


def require_room_to_grow(strategy: Strategy, initial: ServerState) -> None:
    if depends_on_its_clients(strategy, initial):
        raise InputError(
            "--start-with: this strategy's state on the server depends on who its clients are, so "
            "it cannot take in a late one. Leave the option out, or if that state is a mean of the "
            "clients', say so in server_state_is_mean_over."
        )
