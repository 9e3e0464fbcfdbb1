"""Byzantine clients that know the round's honest updates, and all send one vector made of them.

They act on the server's side of a simulation, where those updates come together.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np
import torch
from pydantic import PositiveFloat
from torch import Tensor

from fedsim.core.errors import InputError
from fedsim.core.randomness import Integers
from fedsim.federation.messages import Assignment, Broadcast, Report
from fedsim.federation.rounds import Responses, Schedule
from fedsim.federation.server.nodes import Nodes
from fedsim.federation.stages.adversary.byzantine import Byzantine, ByzantineClients
from fedsim.federation.stages.base import Exchange

_USUAL_SHIFT = 1.5


class Colluding(Byzantine):
    @abstractmethod
    def forged(self, honest: Tensor, hostile: int) -> Tensor:
        """What each of the `hostile` clients sends, given the honest updates in rows."""

    def controlled(self, population: int, seed: int) -> ByzantineClients:
        return Colluders(self, super().controlled(population, seed).clients, seed)


class Alie(Colluding):
    """Clients that hide within the honest updates' spread ("a little is enough").

    With the honest updates' mean M and sample deviation S in each coordinate, they send M - k S.

    Baruch, Baruch and Goldberg, "A Little Is Enough", NeurIPS 2019.
    """

    scale: PositiveFloat | None = None
    """k. Left out: the paper's, for n updates of which f are hostile: the normal quantile of
    (n - f - s) / (n - f), with s = floor(n/2 + 1) - f. With so few hostile ones that this is not
    above 0, and so no attack, it is 1.5."""

    def forged(self, honest: Tensor, hostile: int) -> Tensor:
        if len(honest) == 1:
            return honest[0]
        deviation, mean = torch.std_mean(honest, dim=0)
        return mean - (self.scale or _supported_shift(len(honest), hostile)) * deviation


def _supported_shift(honest: int, hostile: int) -> float:
    supporters = max((honest + hostile) // 2 + 1 - hostile, 1)
    share = (honest - supporters) / honest
    return NormalDist().inv_cdf(share) if share > 0.5 else _USUAL_SHIFT


class Ipm(Colluding):
    """Clients that send the honest mean reversed (inner product manipulation).

    With the honest updates' mean M, they send -scale M. The plain mean of n updates, f of them
    hostile, turns round only if scale > (n - f) / f.

    Xie, Koyejo and Gupta, "Fall of Empires", UAI 2019.
    """

    scale: PositiveFloat = 2.0
    """The size of the reversed mean."""

    def forged(self, honest: Tensor, hostile: int) -> Tensor:
        return -self.scale * honest.mean(dim=0)


@dataclass(frozen=True)
class Colluders(ByzantineClients):
    """Forges each message of the model's size; one called "model", less the server's."""

    adversary: Colluding
    clients: Integers

    needs_single_updates = True

    def exchange(
        self,
        inner: Exchange,
        schedule: Schedule,
        nodes: Nodes,
        broadcast: Broadcast,
        assignment: Assignment,
    ) -> Responses:
        responses, model = inner(broadcast, assignment), schedule.start.model
        reports = [report for report in responses.reports if report.accepted.any()]
        hostile = [np.isin(report.clients[report.accepted], self.clients) for report in reports]
        count = sum(int(own.sum()) for own in hostile)
        if not 0 < count < len(responses.accepted):
            return responses
        forged = {}
        for name, rows in reports[0].singles.items():
            if rows.shape[1:] == model.shape and rows.is_floating_point():
                honest = [
                    r.singles[name][np.flatnonzero(~own)]
                    for r, own in zip(reports, hostile, strict=True)
                ]
                origin = model if name == "model" else 0
                forged[name] = origin + self.adversary.forged(
                    torch.cat(honest).double() - origin, count
                )
        if not forged:
            raise InputError(
                "adversary.kind: the strategy sends nothing of the model's size for these clients "
                'to forge. Use "sign-flip".'
            )
        return replace(responses, reports=[self._with(forged, r) for r in responses.reports])

    def _with(self, forged: dict[str, Tensor], report: Report) -> Report:
        hostile = torch.from_numpy(np.isin(report.clients[report.accepted], self.clients))[:, None]
        if not hostile.any():
            return report
        rows = report.singles
        singles = {
            name: torch.where(hostile, v.to(rows[name]), rows[name]) for name, v in forged.items()
        }
        means = {name: mean for name, mean in report.means.items() if name not in forged}
        return replace(report, singles=rows | singles, means=means)
