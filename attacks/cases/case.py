"""A case to attack. The truth is kept apart from what the attacker sees."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedsim.core.errors import InputError
from fedsim.data.samples import Samples

from ..results import Origin
from .observation import Observation
from .reference import Reference


class UnattackableError(InputError):
    """No attack here can learn anything from this update. An audit notes that, and goes on."""


@dataclass(frozen=True)
class Case:
    views: tuple[Observation, ...]
    """One for each round, on the same samples and of the same model."""
    origin: Origin
    default_folder: Path
    truth: Samples | None
    """The true samples, in the attack's input space. Only the scorer reads them."""
    labels: Tensor | None
    """The labels for `--labels known`, sorted so that they do not reveal the samples' order."""
    reference: Reference | None = None
    """The attacker's public samples, which also serve as blind guesses and as non-members."""

    @property
    def view(self) -> Observation:
        return self.views[-1]

    @property
    def public(self) -> Samples | None:
        return None if self.reference is None else self.reference.samples

    @property
    def source(self) -> str:
        """Which update this is, in words."""
        origin, plural = self.origin, "s" * (len(self.views) > 1)
        if "round" not in origin:
            return "this update"
        when = rounds_in_words(origin.get("rounds", [origin["round"]]))
        if "clients" in origin:
            return f"the sum{plural} of {self.view.clients} clients' updates in {when}"
        return f"the update{plural} of {client_in_words(origin)} in {when}"

    def views_on(self, device: torch.device) -> tuple[Observation, ...]:
        if device == self.view.start.device:
            return self.views
        model = self.view.model.copy_to(device)
        return tuple(view.moved_to(model) for view in self.views)


def combined(cases: Sequence[Case]) -> Case:
    """One client's rounds, or one cohort's. Updates that tell nothing are left out."""
    cases = [case for case in cases if case.view.is_informative] or cases[-1:]
    last, rounds = cases[-1], [case.origin["round"] for case in cases]
    if len(cases) == 1:
        return last
    if any(case.view.samples != last.view.samples for case in cases):
        raise UnattackableError(
            "--rounds: the client's number of samples changes between these rounds. Choose rounds "
            "in which it trained on the same samples."
        )
    name = last.default_folder.name.replace(
        f"round-{rounds[-1]}", f"rounds-{rounds[0]}-{rounds[-1]}"
    )
    return replace(
        last,
        views=tuple(case.view for case in cases),
        origin={**last.origin, "rounds": rounds},
        default_folder=last.default_folder.with_name(name),
    )


def client_in_words(origin: Mapping[str, Any]) -> str:
    return f"client {origin['client']}" + (f" ({origin['site']})" if "site" in origin else "")


def rounds_in_words(rounds: Sequence[int]) -> str:
    first, last = rounds[0], rounds[-1]
    if len(rounds) <= 2:
        return f"rounds {first} and {last}" if len(rounds) == 2 else f"round {first}"
    if len(rounds) == last - first + 1:
        return f"rounds {first} to {last}"
    return f"{len(rounds)} rounds from {first} to {last}"


def sorted_labels(labels: Tensor) -> Tensor:
    return labels[labels.reshape(len(labels), -1)[:, 0].argsort()]
