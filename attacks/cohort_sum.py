"""The sum of a round's updates, which is all that a server sees under secure aggregation."""

from dataclasses import replace

import torch
from torch import Tensor

from fedsim.core.errors import InputError, abridge
from fedsim.data.samples import Samples
from fedsim.training.objective import Pull, Terms

from .cases import Case, RecordedRun, chosen_updates, sorted_labels
from .observation import Observation


def summed_case(run: RecordedRun, round: int | None, client: int | None) -> Case:
    path = run.folder.path
    if client is not None:
        raise InputError("--sum takes all the recorded clients of a round. Leave --client out.")
    updates = chosen_updates(path, round, None)
    if len(rounds := sorted({round for round, _ in updates})) > 1:
        raise InputError(f"{path} has updates of round {abridge(rounds)}. Choose with --round.")
    if len(updates) == 1:
        raise InputError(
            f"--sum: round {rounds[0]} has one recorded update. Record the whole cohort, with "
            "record.rounds and without record.clients."
        )
    cases = [run.case(*update) for update in updates]
    kept = [case.truth.tensors for case in cases if case.truth is not None]
    truth = Samples(*map(torch.cat, zip(*kept, strict=True))) if len(kept) == len(cases) else None
    origin = {key: cases[0].origin[key] for key in ("run", "round", "strategy")}
    return Case(
        view=_mean_of([case.view for case in cases]),
        origin=origin | {"clients": [client for _, client in updates]},
        default_folder=run.folder.attacks / f"round-{rounds[0]}-sum",
        truth=truth,
        labels=None if truth is None else sorted_labels(truth.targets),
        reference=run.reference,
    )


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
