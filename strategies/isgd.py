import logging
from collections.abc import Callable

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from fedsim import Aggregate, Federation, InputError, Replies, Server
from fedsim.core.limits import require_memory

from .graphs import BYTES_PER_LINK, CompleteGraph, Graph
from .matrices import Matrix, positive_definite
from .mirrors import Mirror, to_dual, to_model
from .own_models import OwnModels, brownian, publish
from .topologies import Topology

logger = logging.getLogger(__name__)


class InteractingSGD(OwnModels, Topology):
    """Interacting SGD: every client keeps its own model and is pulled toward its neighbours.

    With the graph's Laplacian L, the learning rate lr and standard normal xi, a round is

        x <- x - lr (grad f(x) + strength L x + L y) + noise sqrt(lr) xi
        y <- y + lr L x        with the new x, if `exact`; otherwise y = 0

    Under a mirror map these act on a dual variable, and the gradient is taken at its image. A
    link that is lost, or that leads to an absent client, is dropped at both ends, which keeps
    the mean. That mean is the published model.

    Limit: only the clients of one round pull on each other. With small cohorts of unlike clients
    their models stay apart, and the mean is worse than FedAvg's model.

    Borovykh, Kantas, Parpas and Pavliotis, arXiv 2007.07704, and arXiv 2201.08642 for the exact
    variant.
    """

    strength: NonNegativeFloat | None = None
    """The interaction strength (theta). Left out: the most that moves no client over half way to
    its neighbours in a round."""
    noise: NonNegativeFloat = 0.0
    """The deviation of the added noise (sigma)."""
    exact: bool = False
    """Add multipliers that remove the bias which differing losses leave."""
    link_loss: float = Field(0.0, ge=0, lt=1)
    """The chance that a link is down in a round."""
    mirror: Mirror = "euclidean"
    """The model is z, softmax(z), exp(z), or z times the inverse of `preconditioner`."""
    preconditioner: Matrix = 1.0
    """For the mirror "preconditioned": a number, a diagonal or a matrix."""

    def unused_options(self) -> dict[str, str]:
        unused = super().unused_options()
        if self.mirror != "preconditioned":
            unused["preconditioner"] = 'strategy.mirror is not "preconditioned"'
        if self.topology == "none":
            coupling = ["weights", "strength", "exact", "link_loss"]
            unused |= dict.fromkeys(coupling, 'with strategy.topology = "none" there are no links')
        elif self.strength == 0 and not self.exact:
            coupling = ["topology", "weights", "degree", "probability", "edges", "link_loss"]
            unused |= dict.fromkeys(coupling, "at strategy.strength = 0 no client pulls on another")
        return unused

    def check(self, federation: Federation) -> dict[str, str]:
        graph, lr = self.graph(len(federation.sizes), federation.seed), federation.settings.lr
        if isinstance(graph, CompleteGraph) and self.link_loss:
            require_memory(
                BYTES_PER_LINK * graph.link_count,
                f"strategy.link_loss: a draw for each of {graph.link_count:,} links",
                'Leave it out, or use a sparse graph such as "ring" or "random-regular".',
            )
        if self.weights != "metropolis" and self._has_own_weights(graph.size):
            logger.warning("strategy.weights has no effect: the edge list has its own weights.")
        components, gap, largest = graph.spectrum()
        notes = {"graph": f"{self.topology}, {graph.link_count:,} links, spectral gap {gap:.6g}"}
        if components > 1:
            notes["graph"] += f"; disconnected: its {components:,} parts cannot reach consensus"
        if not largest:
            return notes
        limit = self._limit(federation, largest)
        if limit <= 0:
            raise InputError(
                f"client.lr: on this graph the exact variant is unstable at any strength. Use a "
                f"rate below {2 / largest:.6g}."
            )
        strength = self._strength(graph, lr)
        if strength >= limit * (1 - 1e-12):
            raise InputError(
                f"strategy.strength: {strength:g} is certainly unstable on this graph at "
                f"client.lr = {lr:g}. Only a strength below {limit:.6g} could work."
            )
        return notes | {"stability": f"strength {strength:.6g}, against a limit of {limit:.6g}"}

    def server_state(self, federation: Federation) -> dict[str, Tensor]:
        graph = self.graph(len(federation.sizes), federation.seed)
        strength = torch.tensor(self._strength(graph, federation.settings.lr), dtype=torch.float64)
        state = {"strength": strength}
        if isinstance(graph, CompleteGraph) and self.link_loss:
            graph = graph.link_by_link()
        if isinstance(graph, Graph):
            state |= {"links": graph.links, "weights": graph.weights}
        return state | ({} if self.mirror == "euclidean" else {"Q": self._metric(federation)})

    def server_rows(self, federation: Federation) -> dict[str, Tensor]:
        rows = super().server_rows(federation)
        if self.mirror != "euclidean":
            metric = self._metric(federation)
            rows["duals"] = to_dual(self.mirror, rows["models"], metric)
            rows["models"] = to_model(self.mirror, rows["duals"], metric)
        if self.exact:
            # L y itself is stored, so that it stays right when the links change.
            rows["Ly"] = torch.zeros_like(rows["models"])
        return rows

    def aggregate(self, server: Server, replies: Replies) -> Aggregate:
        state, present, lr, rows = server.state, replies.clients, server.lr, {}
        x = server.rows("models" if self.mirror == "euclidean" else "duals", present)
        graph, step = self._working_links(server).among(present), replies.each("step")
        rate = -lr * float(state["strength"])

        times_laplacian: Callable[[Tensor], Tensor]
        if isinstance(graph, CompleteGraph):
            times_laplacian = graph.laplacian_times
            x += step.add_(times_laplacian(x), alpha=rate)
        else:
            laplacian = graph.laplacian(x.dtype)
            times_laplacian = laplacian.matmul
            x += step.addmm_(laplacian, x, alpha=rate)
        if self.noise:
            x += brownian(server, self.noise, x)
        if self.exact:
            pull = server.rows("Ly", present)
            x -= lr * pull
            rows["Ly"] = pull + lr * times_laplacian(times_laplacian(x))
        if self.mirror != "euclidean":
            rows["duals"], x = x, to_model(self.mirror, x, state["Q"])
        return publish(server, replies, x, None, **rows)

    def _working_links(self, server: Server) -> Graph | CompleteGraph:
        size, state = len(server.federation.sizes), server.state
        if "links" not in state:
            return self.graph(size, server.federation.seed)
        graph = Graph(size, state["links"], state["weights"])
        if not self.link_loss:
            return graph
        draws = torch.rand(graph.link_count, generator=server.generator("links"))
        return graph.with_links(draws >= self.link_loss)

    def _metric(self, federation: Federation) -> Tensor:
        size = len(federation.start)
        return positive_definite(self.preconditioner, size, "strategy.preconditioner")

    def _limit(self, federation: Federation, largest: float) -> float:
        """The strength from which the mode of L's `largest` eigenvalue grows at any curvature."""
        lr, size, cohort = federation.settings.lr, len(federation.sizes), federation.cohort_size
        used = (1 - self.link_loss) * cohort * max(cohort - 1, 1) / (size * (size - 1))
        if used < 1:  # the expected step has that share of L
            return 2 / (lr * used * largest)
        return (4 - self.exact * (lr * largest) ** 2) / (2 * lr * largest)

    def _strength(self, graph: Graph | CompleteGraph, lr: float) -> float:
        if self.strength is not None:
            return self.strength
        return 0.5 / (lr * float(graph.degrees().max() or 1))
