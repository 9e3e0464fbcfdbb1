"""The `[server]` section: who takes part in a round, and what is measured."""

from typing import Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from fedsim.core.errors import InputError
from fedsim.core.options import Options
from fedsim.core.randomness import Integers, choose, generator


class ServerSettings(Options):
    """Cohorts and evaluation."""

    clients_per_round: PositiveInt | None = None
    """The cohort's size; under Poisson sampling, its mean. Left out: all clients."""
    sampling: Literal["uniform", "poisson"] = "uniform"
    """A fixed number of clients, or each client by its own toss of a coin."""
    cohorts: list[list[NonNegativeInt]] | None = Field(None, min_length=1)
    """Each round's clients, in place of sampling. The list repeats when it runs out."""
    deadline: PositiveFloat | None = None
    """The seconds after which a round goes on without those that have not answered: real ones on
    devices, and simulated ones with `[devices]`. Left out: it waits for all who are online.
    Devices that leave a round without its quorum are asked again."""
    quorum: PositiveInt = 1
    """The fewest accepted updates with which a round counts; at most the whole cohort. Until it
    has them, a round also waits for real devices that are offline."""
    secure_aggregation: bool = False
    """Clients mask their updates, so that the server learns only their sum."""
    evaluate_every: NonNegativeInt = 1
    """Rounds between evaluations. The last round is always evaluated; 0 means only that one."""
    evaluate_clients: bool = False
    """Also evaluate on all clients' own samples, pooled. Always done when nothing is held out."""
    evaluate_models: NonNegativeInt = 20
    """Where clients keep models of their own, how many of those to evaluate: a fixed sample."""
    keep_best: bool = False
    """The run's model is that of its best round on the validation samples, and not its last."""
    patience: PositiveInt | None = None
    """End the run at an evaluation that comes so many rounds or more after the best one."""
    best_by: Literal["accuracy", "loss", "rmse", "perplexity", "auc", "f1"] | None = None
    """What decides the best round. Left out: the accuracy, or without one the loss."""
    log_clients: bool = False
    """Add each client's own figures to the metrics, under `clients`."""

    def unused_options(self) -> dict[str, str]:
        unused = {}
        if self.clients_per_round is None and not self.cohorts:
            unused["sampling"] = "without server.clients_per_round, every client takes part"
        if self.clients_per_round == 1 and self.sampling == "uniform":
            unused["quorum"] = "a round has one client, and the quorum is at most the whole cohort"
        if not self.watches_validation:
            unused["best_by"] = "neither server.keep_best nor server.patience is set"
        return unused

    @property
    def watches_validation(self) -> bool:
        return self.keep_best or self.patience is not None

    def check(self, population: int) -> None:
        if (self.clients_per_round or 0) > population:
            raise InputError(
                f"server.clients_per_round: {self.clients_per_round:,} is more than the "
                f"{population:,} clients that there are. Lower it, or leave it out for all."
            )
        if self.cohorts and (self.clients_per_round or self.sampling != "uniform"):
            raise InputError(
                "server.cohorts: a list of cohorts replaces sampling. Remove it, or remove "
                "server.clients_per_round and server.sampling."
            )
        if unknown := [c for cohort in self.cohorts or [] for c in cohort if c >= population]:
            raise InputError(
                f"server.cohorts: there is no client {unknown[0]}. Use 0 to {population - 1}."
            )

    def cohort_size(self, population: int) -> int:
        if self.cohorts:
            return max(len(set(cohort)) for cohort in self.cohorts)
        return self.clients_per_round or population

    def for_one_client(self) -> "ServerSettings":
        everyone = {"clients_per_round": None, "sampling": "uniform", "cohorts": None}
        return self.model_copy(update=everyone)

    def cohort(self, seed: int, round: int, population: int) -> Integers:
        if self.cohorts:
            return np.unique(np.array(self.cohorts[(round - 1) % len(self.cohorts)], np.int64))
        count = self.cohort_size(population)
        if self.sampling == "poisson":
            # Given its binomial size, a Poisson sample is a uniform one.
            count = generator(seed, "cohort size", round).binomial(population, count / population)
        return choose(count, population, seed, "cohort", round)

    def evaluates(self, round: int, rounds: int) -> bool:
        return round == rounds or (self.evaluate_every > 0 and round % self.evaluate_every == 0)
