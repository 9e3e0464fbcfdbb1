"""The options that choose who is linked to whom."""

import math
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt

from fedsim import InputError
from fedsim.core.limits import require_memory
from fedsim.core.options import Options

from .edge_lists import read_edge_list
from .graphs import BYTES_PER_LINK, CompleteGraph, Graph


class Topology(Options):
    topology: Literal[
        "none",
        "complete",
        "ring",
        "path",
        "star",
        "torus",
        "barbell",
        "random-regular",
        "erdos-renyi",
        "edge-list",
    ] = "complete"
    """The graph. A torus is as nearly square as the number of clients allows."""
    weights: Literal["metropolis", "unit"] | PositiveFloat = "metropolis"
    """Each link's weight: 1/(1 + the larger of its ends' degrees), 1, or this number. An edge
    list's own weights come first."""
    degree: PositiveInt = 4
    """Links a client, for "random-regular"."""
    probability: float = Field(0.3, gt=0, le=1)
    """The chance of each link, for "erdos-renyi"."""
    edges: Path | None = None
    """For "edge-list", a file with two clients a line and optionally a weight."""

    def unused_options(self) -> dict[str, str]:
        needs = {"degree": "random-regular", "probability": "erdos-renyi"}
        return {
            option: f'strategy.topology is not "{topology}"'
            for option, topology in needs.items()
            if self.topology != topology
        }

    def graph(self, size: int, seed: int) -> Graph | CompleteGraph:
        if (self.topology == "edge-list") != (self.edges is not None):
            raise InputError(
                'strategy.edges: a file of links and topology = "edge-list" go together. Set both.'
            )
        weight = 1.0 if isinstance(self.weights, str) else self.weights
        if self.topology == "complete":
            return CompleteGraph(size, 1 / size if self.weights == "metropolis" else weight)
        links_a_client = {
            "barbell": size / 4,
            "erdos-renyi": self.probability * size / 2,
            "random-regular": min(self.degree, size) / 2,
        }
        require_memory(
            BYTES_PER_LINK * links_a_client.get(self.topology, 0) * size,
            f"strategy.topology: this graph of {size:,} clients",
            'Use "complete", or a sparse one such as "ring".',
        )
        listed = read_edge_list(self.edges, size) if self.edges else {}
        ends = list(listed) or [(a, b) for a, b in self._network(size, seed).edges if a != b]
        links = torch.tensor(ends, dtype=torch.int64).reshape(-1, 2)
        if listed and None not in listed.values():
            weights = torch.tensor(list(listed.values()), dtype=torch.float64)
        elif self.weights == "metropolis":
            degrees = torch.bincount(links.flatten(), minlength=size)
            weights = 1 / (1 + degrees[links].amax(dim=1).double())
        else:
            weights = torch.full((len(links),), weight, dtype=torch.float64)
        return Graph(size, links, weights)

    def _has_own_weights(self, size: int) -> bool:
        return self.edges is not None and None not in read_edge_list(self.edges, size).values()

    def _network(self, size: int, seed: int) -> Any:
        import networkx as nx

        match self.topology:
            case "ring":
                return nx.cycle_graph(size)
            case "path":
                return nx.path_graph(size)
            case "star":
                return nx.star_graph(size - 1)
            case "torus":
                rows = max(n for n in range(1, math.isqrt(size) + 1) if size % n == 0)
                grid = nx.grid_2d_graph(rows, size // rows, periodic=True)
                return nx.convert_node_labels_to_integers(grid, ordering="sorted")
            case "barbell":
                return nx.barbell_graph(size // 2, size % 2) if size > 3 else nx.path_graph(size)
            case "random-regular":
                if self.degree >= size or self.degree * size % 2:
                    raise InputError(
                        f"strategy.degree: no graph of {size} clients has {self.degree} links at "
                        "each. Give fewer than the clients, and an even number if they are odd."
                    )
                return nx.random_regular_graph(self.degree, size, seed)
            case "erdos-renyi":
                return nx.fast_gnp_random_graph(size, self.probability, seed)
        return nx.empty_graph(size)
