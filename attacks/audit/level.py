"""All that an audit measures of one run."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

from fedsim.core.errors import InputError
from fedsim.core.progress import announce
from fedsim.core.storage.documents import read_document
from fedsim.core.storage.folders import unused_path
from fedsim.experiments.run_folder import RunFolder
from fedsim.federation.stages.recording.store import recorded

from ..api import UninformativeError, attack
from ..canaries.experiment import empirical_epsilon
from ..membership.api import infer_membership

Result = dict[str, Any]

UTILITY = ("test_accuracy", "test_rmse", "train_accuracy", "train_rmse", "test_loss", "train_loss")
QUALITY = ("psnr_capped", "mse", "word_recall")
_SCORES = ("psnr", "ssim", *QUALITY, "label_accuracy", "word_precision", "word_order")
_MOST_PHASES = 5


@dataclass(frozen=True)
class Level:
    run: RunFolder
    noise: float
    summary: Result
    attacks: list[Result]
    membership: Result | None
    empirical_epsilon: float | None
    untested: list[str]
    """Why some attack could not be made."""

    @property
    def epsilon(self) -> float:
        return math.inf if self.summary["epsilon"] is None else float(self.summary["epsilon"])

    @property
    def utility(self) -> dict[str, float]:
        names = [name for name in UTILITY if name in self.summary][:1]
        return {n: self.summary[n] for n in names if self.summary["status"] == "completed"}

    @property
    def defence(self) -> str:
        terms = self.summary["privacy"]
        return "DP-SGD" if terms.get("unit") == "sample" else f"noise at the {terms['noise_at']}"

    @property
    def figures(self) -> dict[str, float]:
        """The row of audit.csv. The attacks' figures are over all recorded updates."""
        figures = {"noise": self.noise, "epsilon": self.epsilon} | self.utility
        figures |= self.attack_figures()
        if self.membership is not None:
            figures["tpr_at_1_percent"] = self.membership["tpr_at_1_percent"]
            if "final_model" in self.membership:
                figures["final_model_auc"] = self.membership["final_model"]["auc"]
        shown = self.empirical_epsilon
        return figures | ({} if shown is None else {"empirical_epsilon": shown})

    @property
    def phases(self) -> dict[str, list[int]]:
        """The recorded rounds: one by one if they are few, and otherwise by halves of the run."""
        rounds = sorted({round for round, _ in recorded(self.run.path)})
        groups = [[round] for round in rounds]
        if len(rounds) > _MOST_PHASES or "rounds" not in self.run.read_scenario()["record"]:
            middle = self.summary["rounds"] / 2
            groups = [list(half) for _, half in groupby(rounds, lambda round: round > middle)]
        return {f"rounds {g[0]} to {g[-1]}" if g[1:] else f"round {g[0]}": g for g in groups}

    def attack_figures(
        self, rounds: list[int] | None = None, client: int | None = None
    ) -> dict[str, float]:
        def keep(result: Result) -> bool:
            in_rounds = rounds is None or result["round"] in rounds
            return in_rounds and client in (None, result["client"])

        results = [result for result in self.attacks if keep(result)]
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
            figures["samples"] = sum(result["settings"]["samples"] for result in results)
        if tests := [test for test in (self.membership or {}).get("updates", []) if keep(test)]:
            figures["membership_auc"] = fmean(
                [t["auc"] for t in tests], [t["members"] for t in tests]
            )
        return figures

    def update_rows(self) -> Iterator[dict[str, float]]:
        for round, client in recorded(self.run.path):
            own = self.attack_figures([round], client)
            yield {"noise": self.noise, "round": round, "client": client} | own


def measure(
    run: RunFolder, noise: float, method: str, options: dict[str, Any], device: str
) -> Level:
    attacks, untested = [], []
    for round, client in recorded(run.path):
        stem = run.attacks / f"round-{round}-client-{client}-{method}"
        if (result := _earlier(stem, options)) is None:
            announce(f"Attacking round {round}, client {client} at noise {noise:g}.")
            which: Result = {"round": round, "client": client, "out": unused_path(stem)}
            which["device"] = device
            try:
                result = attack(run.path, method=method, options=options, quiet=True, **which)
            except UninformativeError:
                untested.append(f"Client {client}'s update in round {round} is zero or not finite.")
                continue
        attacks.append(result)
    if (membership := _earlier(run.attacks / "membership", {})) is None:
        announce(f"Testing membership and canaries at noise {noise:g}.")
        try:
            membership = infer_membership(run.path, quiet=True, device=device)
        except InputError as error:
            untested.append(f"Membership: {error}")
    shown = membership.get("empirical_epsilon") if membership else empirical_epsilon(run, 0)
    return Level(run, noise, run.read_summary(), attacks, membership, shown, untested)


def _earlier(stem: Path, options: dict[str, Any]) -> Result | None:
    """A completed result with these options, that was scored as it would be now."""
    for path in sorted(stem.parent.glob(f"{stem.name}*/result.json")):
        result = read_document(path)
        is_whole = result["status"] == "completed" and "findings" in result
        is_default = (result["seed"], result.get("labels", "infer")) == (0, "infer")
        if is_whole and is_default and result.get("options", {}) in (options, {}):
            return result | {"folder": str(path.parent)}
    return None
