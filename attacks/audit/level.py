"""All that an audit measures of one run."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from fedsim.experiments.run_folder import RunFolder
from fedsim.federation.stages.compression.codecs import codec_of

from ..canaries.experiment import is_ceiling

Result = Mapping[str, Any]

UTILITY = ("test_accuracy", "test_rmse", "train_accuracy", "train_rmse", "test_loss", "train_loss")
QUALITY = ("psnr_capped", "mse", "word_recall")
_SCORES = (
    *("psnr", "ssim", *QUALITY, "label_accuracy"),
    *("word_precision", "word_order", "rouge_1", "rouge_2"),
)


@dataclass(frozen=True)
class Level:
    run: RunFolder
    noise: float
    summary: Result
    is_secure: bool
    """Whether the server sees only the sums of updates."""
    attacks: list[Result]
    membership: Result | None
    planting: Result | None
    empirical_epsilon: float | None
    untested: list[str]
    """Why some attack could not be made."""

    @property
    def epsilon(self) -> float:
        return math.inf if self.summary["epsilon"] is None else float(self.summary["epsilon"])

    @property
    def is_at_ceiling(self) -> bool:
        """Whether the canaries have shown all that so many can."""
        return is_ceiling(self.empirical_epsilon or 0)

    @property
    def utility(self) -> dict[str, float]:
        names = [name for name in UTILITY if name in self.summary][:1]
        return {n: self.summary[n] for n in names if self.summary["status"] == "completed"}

    @property
    def defence(self) -> str:
        terms = self.summary["privacy"]
        noise = "DP-SGD" if terms.get("unit") == "sample" else f"noise at the {terms['noise_at']}"
        codec = self.run.read_scenario().get("compression")
        others = [codec_of(codec).describe()] if codec else []
        return " and ".join([*others, *["secure aggregation"] * self.is_secure, noise])

    @property
    def strongest(self) -> list[Result]:
        """One attack on each client or cohort, so that no sample counts twice."""
        best: list[Result] = []
        for result in sorted(self.attacks, key=_strength, reverse=True):
            if not any(owners_of(result) & owners_of(other) for other in best):
                best.append(result)
        return best

    @property
    def figures(self) -> dict[str, float]:
        """The row of audit.csv."""
        figures = {"noise": self.noise, "epsilon": self.epsilon} | self.utility
        figures |= _attack_figures(self.strongest)
        if self.membership is not None:
            figures["membership_auc"] = self.membership["auc"]
            figures["tpr_at_1_percent"] = self.membership["tpr_at_1_percent"]
            if "final_model" in self.membership:
                figures["final_model_auc"] = self.membership["final_model"]["auc"]
        if self.planting is not None:
            figures["planted_recovered"] = self.planting["recovered"]
            figures["planted_blind_recovered"] = self.planting["blind_scores"]["recovered"]
            figures["planted_samples"] = self.planting["samples"]
        shown = self.empirical_epsilon
        return figures | ({} if shown is None else {"empirical_epsilon": shown})

    @property
    def phases(self) -> dict[str, list[Result]]:
        """The attacks, by which of a client's updates they saw."""
        phases: dict[str, list[Result]] = {}
        alone = [result for result in self.attacks if "rounds" not in result]
        for result in self.attacks:
            rounds = [other["round"] for other in alone if owners_of(other) == owners_of(result)]
            if "rounds" in result:
                name = "all updates"
            else:
                name = "first update" if result["round"] == min(rounds) else "last update"
            phases.setdefault(name, []).append(result)
        return phases

    def figures_of(self, results: Sequence[Result]) -> dict[str, float]:
        """Of these attacks, and of the membership tests of the same updates."""
        figures, membership = _attack_figures(results), self.membership or {}
        tests = {_key(t): t for kind in ("updates", "combined") for t in membership.get(kind, [])}
        if own := [tests[key] for key in map(_key, results) if key in tests]:
            figures["membership_auc"] = fmean([t["auc"] for t in own], [t["members"] for t in own])
        return figures

    def update_rows(self) -> Iterator[dict[str, float]]:
        for result in self.attacks:
            which = {"round": result["round"], "rounds": len(rounds_of(result))}
            which |= {"client": result["client"]} if "client" in result else {}
            yield {"noise": self.noise} | which | self.figures_of([result])


def owners_of(result: Result) -> frozenset[int]:
    return frozenset(result.get("clients") or [result["client"]])


def rounds_of(result: Result) -> list[int]:
    return list(result.get("rounds", [result["round"]]))


def _key(result: Result) -> tuple[frozenset[int], tuple[int, ...]]:
    return owners_of(result), tuple(rounds_of(result))


def _strength(result: Result) -> tuple[float, float]:
    if "word_recall" in result:
        return result["word_recall"] * result["word_precision"], result.get("rouge_2", 0)
    return result["recovered"], result.get("psnr_capped", -result["mse"])


def _attack_figures(results: Sequence[Result]) -> dict[str, float]:
    figures = {
        name: fmean(result[name] for result in results)
        for name in _SCORES
        if results and all(name in result for result in results)
    }
    figures |= {
        f"blind_{name}": fmean(result["blind_scores"][name] for result in results)
        for name in figures
        if name in results[0]["blind_scores"]
    }
    if "mse" in figures:
        figures["recovered"] = sum(result["recovered"] for result in results)
        figures["blind_recovered"] = sum(result["blind_scores"]["recovered"] for result in results)
        figures["samples"] = sum(result["settings"]["samples"] for result in results)
    return figures
