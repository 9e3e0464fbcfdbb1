"""A membership test's candidates: the members, and non-members that are like them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsim.core.errors import InputError
from fedsim.data.samples import Samples

from ..reference import Reference
from .roc import Ranks

_MOST_NON_MEMBERS, _LEAST_NON_MEMBERS = 1000, 4
_ENOUGH_OWN = 200


@dataclass(frozen=True)
class MembershipTrial:
    members: Samples
    non_members: Samples
    public: Samples
    """Further non-members, which the attacker may study."""
    weights: Tensor
    """They give the non-members the members' labels, so that a label alone tells nothing."""

    @classmethod
    def of(
        cls, members: Samples, reference: Reference, has_classes: bool, client: int | None
    ) -> "MembershipTrial":
        """The client's own held-out samples are the fairest non-members, if there are enough."""
        usable = ~_are_among(reference.samples.inputs, members.inputs)
        if client is not None and (usable & (reference.owners == client)).sum() >= _ENOUGH_OWN:
            usable &= reference.owners == client
        others = reference.samples[usable.nonzero()[:, 0].numpy()]
        count = min(_MOST_NON_MEMBERS, len(others) // 2)
        weights = torch.ones(count)
        if has_classes and count:
            labels = others.targets[:count]
            size = 1 + int(max(labels.max(), members.targets.max()))
            wanted, present = (part.bincount(minlength=size) for part in (members.targets, labels))
            weights = wanted[labels] / present[labels]
        if (weights > 0).sum() < _LEAST_NON_MEMBERS:
            raise InputError(
                "The run kept too few non-members that are like the client's samples. Run it "
                "again with more held-out data, as with data.test_fraction."
            )
        return cls(members, others[:count], others[count:], weights)

    def ranks(self, score: Callable[[Samples], Tensor], generator: torch.Generator) -> Ranks:
        """The candidates are shuffled, so that their batches cannot tell members apart."""
        both = zip(self.members.tensors, self.non_members.tensors, strict=True)
        count = len(self.members)
        order = torch.randperm(count + len(self.non_members), generator=generator)
        scores = score(Samples(*(torch.cat(pair)[order] for pair in both))).cpu()[order.argsort()]
        return Ranks.of(scores[:count], scores[count:], self.weights)


def _are_among(samples: Tensor, members: Tensor) -> Tensor:
    _, kinds = torch.cat([samples, members]).flatten(1).unique(dim=0, return_inverse=True)
    return torch.isin(kinds[: len(samples)], kinds[len(samples) :])
