"""`fedsim.attacks.infer_membership`: from a run's recorded updates to a folder of results."""

import math
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fedsim.core.accelerators import chosen_device
from fedsim.core.errors import InputError
from fedsim.core.progress import announce
from fedsim.core.randomness import seeded
from fedsim.core.storage.documents import write_json
from fedsim.core.storage.folders import require_empty, unused_path
from fedsim.data.samples import Samples
from fedsim.experiments.runs.trust import Consent
from fedsim.training.process import training_process
from fedsim.training.tasks import Loss

from ..attack_folder import writing_results
from ..canaries.bound import CONFIDENCE
from ..canaries.experiment import empirical_epsilon
from ..cases import Case, RecordedRun, chosen_updates
from ..cohort_sum import summed_case
from ..device import tensors_on
from ..reference import Reference
from ..threat import NO_PROOF, counted
from . import findings
from .model_scores import negative_losses
from .picture import draw_roc
from .roc import Ranks
from .trial import MembershipTrial
from .update_scores import score_candidates

_NOT_TESTED = (
    "Not tested: other updates, a server that tampers with the model, and attacks that train "
    "shadow models."
)


def infer_membership(
    source: str | os.PathLike[str],
    *,
    round: int | None = None,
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
) -> dict[str, Any]:
    """Test which samples were trained on, and return the content of result.json.

    Args:
        source: A run folder with recorded updates and their truth.
        round: With `client`, which updates. All that match are tested, and pooled.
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
        updates = chosen_updates(path, round, client)
        run = RecordedRun(path, live, Consent(trust_code, accept_changes))
        reference = _require_reference(run, updates)
        which = [f"{k}-{v}" for k, v in (("round", round), ("client", client)) if v is not None]
        name = "-".join([*which, *["sum"] * cohort_sum, "membership"])
        folder = unused_path(run.folder.attacks / name) if out is None else Path(out).expanduser()
        require_empty(folder)
        cases = [summed_case(run, round, client)] if cohort_sum else (run.case(*u) for u in updates)
        tested, skipped = [], []
        for case in cases:
            if not case.view.is_informative:
                skipped.append(f"{case.source.capitalize()} is zero or not finite.")
                continue
            if not quiet:
                announce(f"Testing {case.source}.")
            tested.append(_test_update(last := case, reference, seed, place))
        if not tested:
            raise InputError(f"{skipped[0]} Test another.")
        curves = {"update" + "s" * (len(tested) > 1): Ranks.pooled([ranks for ranks, _ in tested])}
        result = _describe(last, next(iter(curves.values())), [about for _, about in tested])
        result["caveats"][:0] = skipped
        if run.folder.model.exists() and not reference.trained_on:
            curves["final model"] = ranks = _test_final_model(run, updates, reference, seed)
            result["final_model"] = ranks.figures() | {"roc": ranks.curve()}
            result["findings"].append(findings.of_test(ranks.figures(), "the final model"))
        else:
            result["findings"].append(
                "The final model was not tested: that takes a finished run with held-out samples."
            )
        result |= _canaries(run, result["findings"], seed, quiet)
    result["findings"].append(_NOT_TESTED)
    result |= {"seed": seed, "status": "completed", "folder": str(folder)}
    with writing_results(folder):
        draw_roc(curves, f"Membership in {result['source']}", folder / "roc.png")
        write_json(folder / "result.json", result)
    return result


def _require_reference(run: RecordedRun, updates: list[tuple[int, int]]) -> Reference:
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


def _test_update(
    case: Case, reference: Reference, seed: int, device: torch.device
) -> tuple[Ranks, dict[str, Any]]:
    assert case.truth is not None
    has_classes, name = bool(case.view.space.spec.classes), ""
    trial = MembershipTrial.of(case.truth, reference, has_classes, case.origin.get("client"))

    def score(candidates: Samples) -> torch.Tensor:
        nonlocal name
        with tensors_on(device):
            both = (Samples(*(t.to(device) for t in s.tensors)) for s in (candidates, trial.public))
            generator = torch.Generator(device).manual_seed(seed)
            name, scores = score_candidates(case.view.to(device), next(both), next(both), generator)
        return scores

    ranks = trial.ranks(score, torch.Generator().manual_seed(seed))
    each = {"false_alarms_of_each_member": ranks.false_alarms.tolist()}
    return ranks, case.origin | {"test": name} | ranks.figures() | each


def _test_final_model(
    run: RecordedRun, updates: list[tuple[int, int]], reference: Reference, seed: int
) -> Ranks:
    model, space, each = run.model_at(run.folder.model), run.space, []

    def score(samples: Samples) -> torch.Tensor:
        return negative_losses(model, Samples(space.to_model(samples.inputs), samples.targets))

    for client, round in {client: round for round, client in updates}.items():
        members = run.truth(round, client)
        assert members is not None
        trial = MembershipTrial.of(members, reference, bool(space.spec.classes), client)
        each.append(trial.ranks(score, torch.Generator().manual_seed(seed)))
    return Ranks.pooled(each)


def _describe(last: Case, ranks: Ranks, updates: list[dict[str, Any]]) -> dict[str, Any]:
    is_one = len(updates) == 1
    source = last.source if is_one else counted(len(updates), "recorded update")
    threat = (
        "An honest but curious server. It has the model that it sent, "
        f"{'the mean of those' if last.view.clients > 1 else 'the model'} that came back, a "
        "candidate sample with its label, and other samples from the same distribution."
    )
    defence = last.view.defence
    return {
        **(last.origin if is_one else {"run": last.origin["run"]}),
        "method": "membership",
        "source": source,
        "findings": [findings.of_test(ranks.figures(), source)],
        "threat_model": threat + (f" It sees the update after {defence}." if defence else ""),
        **ranks.figures(),
        "blind_scores": {"auc": 0.5, "tpr_at_1_percent": 0.01},
        "roc": ranks.curve(),
        "updates": updates,
        "caveats": [
            "The non-members are weighted to have the members' labels. If a client's inputs differ "
            "from theirs in other ways, the test also counts that.",
            NO_PROOF,
        ],
    }


def _canaries(run: RecordedRun, sentences: list[str], seed: int, quiet: bool) -> dict[str, Any]:
    summary = run.folder.read_summary()
    if "privacy" not in summary:
        return {}
    if not quiet:
        announce("Passing canaries through the run's privacy mechanism.")
    proven = math.inf if summary["epsilon"] is None else summary["epsilon"]
    if (empirical := empirical_epsilon(run.folder, seed)) is None:
        sentences.append("There were no canaries: the run's sampling rate is too small for them.")
        return {"epsilon": proven}
    sentences.append(findings.of_canaries(empirical, proven, CONFIDENCE))
    return {"epsilon": proven, "empirical_epsilon": empirical, "confidence": CONFIDENCE}
