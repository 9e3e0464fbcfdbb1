"""A round's line of metrics, written last from its result."""

import logging
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedsim.federation.messages import SUMMED
from fedsim.federation.rounds import DropReason, Outcome, Responses, RoundResult
from fedsim.federation.server.coordinator import Coordinator

logger = logging.getLogger(__name__)

_OCCASIONAL = ("local_loss", "dropped", "rejected", "void", "clients")
_OF_DEVICES = ("participants", "device_metrics", "unevaluated")


class RoundLog:
    def __init__(self, coordinator: Coordinator) -> None:
        self._scheduler = coordinator.scheduler
        self._hides_cohort = coordinator.hides_cohort
        self._logs_clients = coordinator.plan.server.log_clients
        self._reserved = {*_OCCASIONAL, *_OF_DEVICES, *coordinator.evaluator.metric_names()}
        self._reserved.update(coordinator.scheduler.occasional_metrics())
        for half in coordinator.halves:
            self._reserved.update(half.occasional_metrics)
        self._renamed: set[str] = set()

    def row(self, result: RoundResult, seconds: float) -> dict[str, Any]:
        """Work is summed over all who trained; other logs are averaged over those accepted."""
        schedule, responses = result.schedule, result.responses
        if self._hides_cohort:  # whose size the counts of work, the bytes and the time would show
            public = {"round": schedule.round, "lr": schedule.lr} | result.metrics
            return public | self._named(result.strategy_log, public.keys())
        reports = [report for report in responses.reports if len(report.clients)]
        clients = np.concatenate([np.empty(0, np.int64), *(report.clients for report in reports)])
        order = np.argsort(clients)
        accepted = np.concatenate([np.empty(0, np.bool_), *(r.accepted for r in reports)])[order]
        work = _columns([report.work for report in reports], order)
        logs = _columns([report.logs for report in reports], order)

        row: dict[str, Any] = {"round": schedule.round, "lr": schedule.lr, "cohort": len(clients)}
        polled = [
            report for report in (schedule.poll or Responses([])).reports if len(report.clients)
        ]
        row |= {"polled": sum(len(report.clients) for report in polled)} if polled else {}
        for name in SUMMED:
            own = float(work[name].sum()) if name in work else 0
            row[name] = _whole_if_possible(own + sum(float(r.work[name].sum()) for r in polled))
        row |= _means({name: v for name, v in work.items() if name not in SUMMED}, accepted)
        simulated = {
            DropReason.OFFLINE: schedule.cohort[~schedule.online].tolist(),
            DropReason.LATE: responses.late.tolist(),
        }
        dropped = {str(why): own for why, own in (simulated | responses.dropped).items() if own}
        events = {"dropped": dropped, "rejected": responses.rejected.tolist()}
        row |= {name: value for name, value in events.items() if value}
        row |= {"void": True} if result.outcome is Outcome.VOID else {}
        row |= self._scheduler.metrics(result) | result.metrics | {"seconds": seconds}

        taken = row.keys() | work.keys()
        row |= self._named(_means(logs, accepted) | result.strategy_log, taken)
        if self._logs_clients and reports:
            columns = {"id": clients[order], **work, **self._named(logs, taken | {"id"})}
            row["clients"] = {name: values.tolist() for name, values in columns.items()}
        return row

    def _named(self, logs: dict[str, Any], taken: Collection[str]) -> dict[str, Any]:
        """A strategy's log keeps its name, unless the engine may write that."""
        clashes = {name for name in logs if name in taken or name in self._reserved}
        for name in sorted(clashes - self._renamed):
            logger.warning(
                "The engine has a metric '%s', so the strategy's log of that name is written as "
                "'strategy_%s'.",
                *(name, name),
            )
        self._renamed |= clashes
        return {"strategy_" * (name in clashes) + name: value for name, value in logs.items()}


def _columns(parts: list[dict[str, Tensor]], order: NDArray[np.intp]) -> dict[str, Any]:
    names = parts[0] if parts else ()
    return {name: np.concatenate([part[name].numpy() for part in parts])[order] for name in names}


def _means(columns: dict[str, Any], accepted: NDArray[np.bool_]) -> dict[str, float]:
    known = {name: values[accepted & ~np.isnan(values)] for name, values in columns.items()}
    return {name: float(values.mean()) for name, values in known.items() if len(values)}


def _whole_if_possible(value: float) -> float:
    return round(value) if abs(value - round(value)) < 1e-9 else value
