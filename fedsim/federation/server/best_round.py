"""The best round so far on the validation samples: to keep its model, and to stop after it.

All that is known of it lies in the server's state, and so is in every checkpoint.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch

from fedsim.core.directions import direction_of, sign_of
from fedsim.core.errors import InputError, suggest
from fedsim.core.tensor_groups import flatten, group
from fedsim.federation.server.client_models import personal_layout
from fedsim.federation.server.evaluator import Evaluator
from fedsim.federation.server.personal_evaluator import LATEST_SCORES
from fedsim.federation.server.state import ServerState
from fedsim.training.layout import Buffers

_BEST = "fedsim.best"


@dataclass(frozen=True)
class BestRound:
    metric: str
    keeps_model: bool
    patience: int | None

    @classmethod
    def of(cls, evaluator: Evaluator, measures: Collection[str]) -> "BestRound":
        """`measures` are those that the task gives, such as "loss"."""
        plan, settings = evaluator.plan, evaluator.plan.server
        key = "server.keep_best" if settings.keep_best else "server.patience"
        personal = personal_layout(plan.requirements, plan.sharing)
        if settings.keep_best and personal.parameters.names + personal.buffer_names:
            raise InputError(
                "server.keep_best: under this strategy the clients have models of their own, which "
                "cannot be taken back to an earlier round. Leave it out; server.patience works."
            )
        split = _validation_split(evaluator, key)
        if split == "validation" and evaluator.whole_set_metrics is not None:
            measures = [*measures, *evaluator.whole_set_metrics.functions]
        measure = settings.best_by or ("accuracy" if "accuracy" in measures else "loss")
        if measure not in measures:
            raise InputError(
                f"server.best_by: this run measures no {split}_{measure}. "
                + suggest(measure, measures)
            )
        return cls(f"{split}_{measure}", settings.keep_best, settings.patience)

    def noted(self, state: ServerState, metrics: dict[str, Any]) -> ServerState:
        """After an evaluation. Of equally good rounds the first is the best."""
        direction = direction_of(self.metric)
        assert direction is not None
        score, best = sign_of(direction) * metrics.get(self.metric, math.nan), self._best(state)
        if math.isnan(score):
            return state
        noted = {"evaluated": torch.tensor(state.round)}
        if not best or score > float(best["score"]):
            noted["round"] = torch.tensor(state.round)
            noted["score"] = torch.tensor(score, dtype=torch.float64)
            if self.keeps_model:
                kept = {"model": state.model, **state.buffers._asdict()}
                kept |= flatten(clients=group(state.stages, LATEST_SCORES))
                noted |= {name: value.clone() for name, value in kept.items()}
        return replace(state, stages=state.stages | flatten(**{_BEST: noted}))

    def is_out_of_patience(self, state: ServerState) -> bool:
        if self.patience is None or not (best := self._best(state)):
            return False
        return int(best["evaluated"] - best["round"]) >= self.patience

    def to_save(self, state: ServerState) -> ServerState:
        """The state with the run's model, its round, and the clients' scores under it."""
        if not (self.keeps_model and (best := self._best(state))):
            return state
        return replace(
            state,
            round=int(best["round"]),
            model=best["model"],
            buffers=Buffers(best["floats"], best["integers"]),
            stages=state.stages | flatten(**{LATEST_SCORES: group(best, "clients")}),
        )

    def summary(self, state: ServerState) -> dict[str, Any]:
        """Entries for summary.json."""
        best = self._best(state)
        return {"best_round": int(best["round"]), "best_by": self.metric} if best else {}

    def notes(self) -> dict[str, str]:
        """Lines for the start-up summary."""
        kept = "; its model is kept" * self.keeps_model
        stop = f"; the run ends {self.patience} rounds after it" * bool(self.patience)
        return {"best round": f"by {self.metric}{kept}{stop}"}

    def _best(self, state: ServerState) -> dict[str, torch.Tensor]:
        return group(state.stages, _BEST)


def _validation_split(evaluator: Evaluator, key: str) -> str:
    """The clients' own samples come first, as in a sweep's tuning."""
    plan, needs = evaluator.plan, evaluator.plan.requirements
    is_personal = (needs.has_personal_models and needs.shares_model) or not plan.has_global_model
    is_private = "privacy" in plan.sections
    if "validation" in evaluator.client_parts and not is_private:
        return "personal_validation"
    if "validation" in evaluator.held_out and not is_personal:
        return "validation"
    if is_private and (is_personal or "validation" in evaluator.client_parts):
        raise InputError(
            f"{key}: no noise covers the clients' validation scores, so they must not choose the "
            "model. Use data.validation_fraction and a strategy with one model, or leave it out."
        )
    section = "partition" if is_personal or plan.on_devices else "data"
    raise InputError(
        f"{key}: the best round is found on validation samples, never on the test samples. Set "
        f"{section}.validation_fraction = 0.1."
    )
