"""A membership test's candidates: the members, and non-members that are like them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedsim.core.errors import InputError
from fedsim.data.samples import Samples

from ..cases.cohort_sum import joined
from ..cases.reference import Reference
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

    def shuffled(self, generator: torch.Generator) -> tuple[Samples, Tensor]:
        """The candidates, so that their batches cannot tell members apart, and their order."""
        both = joined([self.members, self.non_members])
        order = torch.randperm(len(both), generator=generator)
        return both[order.numpy()], order

    def ranks(self, scores: Tensor, order: Tensor) -> Ranks:
        scores, count = scores.cpu()[order.argsort()], len(self.members)
        return Ranks.of(scores[:count], scores[count:], self.weights)

    def ranks_by_class(self, scores: Tensor, order: Tensor) -> dict[int, Ranks]:
        """Each class's members, among the non-members of that class."""
        own, others = scores.cpu()[order.argsort()].split([len(self.members), len(self.weights)])
        return {
            label: Ranks.of(own[self.members.targets == label], others[alike], self.weights[alike])
            for label in self.members.targets.unique().tolist()
            if (alike := self.non_members.targets == label).sum() >= _LEAST_NON_MEMBERS
        }


def _are_among(samples: Tensor, members: Tensor) -> Tensor:
    _, kinds = torch.cat([samples, members]).flatten(1).unique(dim=0, return_inverse=True)
    return torch.isin(kinds[: len(samples)], kinds[len(samples) :])
