"""The sum of a round's updates, which is all that a server sees under secure aggregation."""

from dataclasses import replace

import torch
from torch import Tensor

from fedsim.core.errors import InputError
from fedsim.data.samples import Samples
from fedsim.training.objective import Pull, Terms

from ..results import Origin
from .case import Case, sorted_labels
from .observation import Observation


def summed(cases: list[Case]) -> Case:
    """From each client's case of one round."""
    first = cases[0]
    kept = [case.truth for case in cases if case.truth is not None]
    truth = joined(kept) if len(kept) == len(cases) else None
    origin: Origin = {
        "run": first.origin["run"],
        "round": first.origin["round"],
        "strategy": first.origin["strategy"],
        "clients": [case.origin["client"] for case in cases],
    }
    return Case(
        views=(_mean_of([case.view for case in cases]),),
        origin=origin,
        default_folder=first.default_folder.with_name(f"round-{origin['round']}-sum"),
        truth=truth,
        labels=None if truth is None else sorted_labels(truth.targets),
        reference=first.reference,
    )


def joined(each: list[Samples]) -> Samples:
    return Samples(*map(torch.cat, zip(*(own.tensors for own in each), strict=True)))


def _mean_of(views: list[Observation]) -> Observation:
    """Weighted by the clients' samples, as in federated averaging."""
    first, samples = views[0], sum(view.samples for view in views)
    if not all(view.start.equal(first.start) for view in views):
        raise InputError(
            "--sum: these clients started from different models, so their sum is no one model's "
            "update. Attack them one by one."
        )

    def mean(values: list[Tensor]) -> Tensor:
        shares = (
            v.double() * view.samples / samples for v, view in zip(values, views, strict=True)
        )
        return sum(shares, torch.zeros(())).to(values[0].dtype)

    # Each client's terms have the gradient c u + o, and so has their mean.
    affine = [view.terms.as_affine(0, first.start[None]) for view in views]
    curvature, offset = (
        None if parts[0] is None else mean([part.flatten() for part in parts if part is not None])
        for parts in zip(*affine, strict=True)
    )
    pull = None if curvature is None else Pull(torch.zeros_like(first.start), float(curvature))
    return replace(
        first,
        end=mean([view.end for view in views]),
        end_floats=mean([view.end_floats for view in views]),
        samples=samples,
        steps=round(sum(view.steps * view.samples for view in views) / samples),
        terms=Terms(pull, offset),
        clients=len(views),
    )
