"""`fedsim.attacks.infer_membership`: from a run's recorded updates to a folder of results."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch
from torch import nn

from fedsim.core.accelerators import chosen_device
from fedsim.core.errors import InputError
from fedsim.core.progress import announce
from fedsim.core.randomness import seeded
from fedsim.core.storage.documents import write_json
from fedsim.core.storage.folders import require_empty, unused_path
from fedsim.experiments.runs.trust import Consent
from fedsim.training.process import training_process
from fedsim.training.tasks import Loss

from ..canaries.bound import CONFIDENCE
from ..canaries.experiment import empirical_epsilon, is_ceiling
from ..cases.case import Case, combined
from ..cases.choice import Rounds, Series, chosen_series, unseen_by_the_server
from ..cases.recorded import RecordedRun
from ..cases.reference import Reference
from ..optimisation.device import tensors_on
from ..reporting.attack_folder import writing_results
from ..reporting.threat import NO_PROOF, counted
from ..results import MembershipResult, Origin, TestFigures, UpdateTest, add
from . import findings
from .model_scores import negative_losses
from .picture import draw_roc
from .roc import Ranks
from .trial import MembershipTrial
from .update_scores import combined_scores, score_candidates

_NOT_TESTED = "This test leaves out a server that lies, and attacks that train shadow models."


def infer_membership(
    source: str | os.PathLike[str],
    *,
    round: int | None = None,
    rounds: Rounds | None = None,
    client: int | None = None,
    cohort_sum: bool = False,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    model: nn.Module | str | None = None,
    loss: Loss | None = None,
    quiet: bool = False,
    trust_code: bool = False,
    accept_changes: bool = False,
    device: str = "auto",
) -> MembershipResult:
    """Test which samples were trained on, and return the content of result.json.

    Args:
        source: A run folder with recorded updates and their truth.
        round: With `client`, which updates. Each client's updates that match are combined, and the
            clients are pooled.
        rounds: In place of `round`: numbers, or a text such as "1-20".
        client: See `round`.
        cohort_sum: Test the sum of a round's recorded updates, as under secure aggregation.
        seed: Decides the canaries, and the candidates' batches.
        out: A new or empty folder. Default: a new one in the run folder's `attacks`.
        model: The run's module if it was a live one, or "file.py:function" if its file has moved.
        loss: The run's loss, if it was a live one.
        quiet: Show no progress.
        trust_code: Run the model's file although the run is somebody else's.
        accept_changes: Build the model although its file was edited after the run.
        device: "cpu", "cuda", or "auto" for CUDA where there is one.
    """
    path, place = Path(source).expanduser(), chosen_device(device, "--device")
    live = {name: value for name, value in (("model", model), ("loss", loss)) if value is not None}
    with training_process(), seeded(seed, "membership"):
        every_series = chosen_series(path, round, rounds, client, cohort_sum)
        run = RecordedRun(path, live, Consent(trust_code, accept_changes))
        reference = _require_reference(run, every_series)
        which = [f"{k}-{v}" for k, v in (("round", round), ("client", client)) if v is not None]
        name = "-".join([*which, *["sum"] * cohort_sum, "membership"])
        folder = unused_path(run.folder.attacks / name) if out is None else Path(out).expanduser()
        require_empty(folder)
        tested, skipped = [], []
        for series in every_series:
            cases = list(series.cases(run))
            idle = [case for case in cases if not case.view.is_informative]
            skipped += [f"{case.source.capitalize()} is zero or not finite." for case in idle]
            if cases := [case for case in cases if case.view.is_informative]:
                if not quiet:
                    announce(f"Testing {combined(cases).source}.")
                tested.append(_test_series(cases, reference, seed, place))
        if not tested:
            raise InputError(f"{skipped[0]} Test another.")
        pooled = Ranks.pooled([own.ranks for own in tested])
        result, curves = _describe(tested, pooled, seed, folder), {"updates": pooled}
        result["caveats"][:0] = skipped
        result["findings"] += unseen_by_the_server(run.folder, every_series)
        if len(by_class := _figures_by_class(tested, run.space.spec.classes)) > 1:
            result["each_class"] = by_class
            result["findings"] += findings.of_classes(by_class)
        if run.folder.model.exists() and not reference.trained_on:
            curves["final model"] = ranks = _test_final_model(run, every_series, reference, seed)
            result["final_model"] = {**ranks.figures(), "roc": ranks.curve()}
            result["findings"].append(findings.of_test(ranks.figures(), "the final model"))
        else:
            result["findings"].append(
                "The final model was not tested: that takes a finished run with held-out samples."
            )
        _add_canaries(run, result, quiet)
    result["findings"].append(_NOT_TESTED)
    with writing_results(folder):
        draw_roc(curves, f"Membership in {result['source']}", folder / "roc.png")
        write_json(folder / "result.json", result)
    return result


@dataclass(frozen=True)
class _Tested:
    """One client's rounds, or one cohort's."""

    source: str
    threat_model: str
    ranks: Ranks
    by_class: dict[int, Ranks]
    together: UpdateTest
    each: list[UpdateTest]


def _require_reference(run: RecordedRun, every_series: list[Series]) -> Reference:
    updates = ((r, c) for series in every_series for r in series.rounds for c in series.clients)
    if not all(run.has_truth(*update) for update in updates):
        raise InputError(
            f"{run.folder.path} did not keep its clients' samples, so there are no members to "
            "test. Run the scenario with record.truth = true."
        )
    if run.reference is None:
        raise InputError(
            f"{run.folder.path} kept no non-members. Run the scenario again, with test samples or "
            "with clients that are not recorded."
        )
    return run.reference


def _test_series(
    cases: list[Case], reference: Reference, seed: int, device: torch.device
) -> _Tested:
    whole = combined(cases)
    assert whole.truth is not None
    has_classes, client = whole.view.space.has_classes, whole.origin.get("client")
    trial = MembershipTrial.of(whole.truth, reference, has_classes, client)
    candidates, order = trial.shuffled(torch.Generator().manual_seed(seed))
    with tensors_on(device):
        candidates, public = candidates.to(device), trial.public.to(device)
        generator = torch.Generator(device).manual_seed(seed)
        views = whole.views_on(device)
        alone = [score_candidates(view, candidates, public, generator) for view in views]
        together = combined_scores(views, alone, candidates, generator)

    def described(case: Case, name: str, scores: torch.Tensor) -> UpdateTest:
        ranks = trial.ranks(scores, order)
        each = ranks.false_alarms.tolist()
        return {**case.origin, **ranks.figures(), "test": name, "false_alarms_of_each_member": each}

    return _Tested(
        whole.source,
        _threat_model(whole),
        trial.ranks(together[1], order),
        trial.ranks_by_class(together[1], order) if has_classes else {},
        described(whole, *together),
        [described(case, *own) for case, own in zip(cases, alone, strict=True)],
    )


def _figures_by_class(tested: list[_Tested], names: Sequence[str]) -> dict[str, TestFigures]:
    return {
        name: Ranks.pooled(each).figures()
        for label, name in enumerate(names)
        if (each := [own.by_class[label] for own in tested if label in own.by_class])
    }


def _test_final_model(
    run: RecordedRun, every_series: list[Series], reference: Reference, seed: int
) -> Ranks:
    model, space, each = run.model_at(run.folder.model), run.space, []
    last = {client: series.rounds[-1] for series in every_series for client in series.clients}
    for client, round in last.items():
        members = run.truth(round, client)
        assert members is not None
        trial = MembershipTrial.of(members, reference, space.has_classes, client)
        candidates, order = trial.shuffled(torch.Generator().manual_seed(seed))
        each.append(trial.ranks(negative_losses(model, space, candidates), order))
    return Ranks.pooled(each)


def _threat_model(case: Case) -> str:
    view = case.view
    return (
        "An honest but curious server. For each round it has the model that it sent, and "
        f"{'the mean of those' if view.clients > 1 else 'the model'} that came back. It has a "
        "candidate sample with its label, and public samples from the same distribution."
    ) + (f" It sees the update after {view.defence}." if view.defence else "")


def _describe(tested: list[_Tested], pooled: Ranks, seed: int, folder: Path) -> MembershipResult:
    updates, last = [update for own in tested for update in own.each], tested[-1]
    source = last.source if len(tested) == 1 else counted(len(updates), "recorded update")
    kept = Origin.__annotations__ if len(tested) == 1 else ["run"]
    origin = cast(Origin, {key: value for key, value in last.together.items() if key in kept})
    figures = pooled.figures()
    result: MembershipResult = {
        "method": "membership",
        "seed": seed,
        "status": "completed",
        "folder": str(folder),
        "source": source,
        "findings": [findings.of_test(figures, source)],
        "threat_model": last.threat_model,
        "auc": figures["auc"],
        "chance_auc": figures["chance_auc"],
        "tpr_at_1_percent": figures["tpr_at_1_percent"],
        "members": figures["members"],
        "non_members": figures["non_members"],
        "blind_scores": {"auc": 0.5, "tpr_at_1_percent": 0.01},
        "roc": pooled.curve(),
        "updates": updates,
        "combined": [own.together for own in tested],
        "caveats": [
            "The non-members are weighted to have the members' labels. If a client's inputs differ "
            "from theirs in other ways, the test also counts that.",
            NO_PROOF,
        ],
    }
    add(result, origin)
    return result


def _add_canaries(run: RecordedRun, result: MembershipResult, quiet: bool) -> None:
    summary = run.folder.read_summary()
    if "privacy" not in summary:
        return
    if not quiet:
        announce("Passing canaries through the run's privacy mechanism.")
    result["epsilon"] = proven = math.inf if summary["epsilon"] is None else summary["epsilon"]
    if (bound := empirical_epsilon(run.folder, result["seed"])) is None:
        result["findings"].append(
            "There were no canaries: the run's sampling rate is too small for them."
        )
        return
    result["findings"].append(findings.of_canaries(bound, proven, CONFIDENCE))
    result["empirical_epsilon"], result["confidence"] = bound, CONFIDENCE
    result["empirical_epsilon_is_ceiling"] = is_ceiling(bound)
