import logging

import torch
from pydantic import NonNegativeFloat

from fedsim import Aggregate, Federation, InputError, Replies, Server

from .matrices import as_tensor, times
from .own_models import OwnModels, brownian, publish

logger = logging.getLogger(__name__)


class NonReversibleLangevin(OwnModels):
    """Langevin dynamics with a rotation that evens out the rates and keeps the stationary law.

    With an antisymmetric J, each client moves on its own:

        x <- x - lr (I - J) grad f(x) + noise sqrt(lr) xi

    Limit: nothing ties the clients together, so each samples its own loss. Their mean, which is
    the published model, is good only where they all have the same.

    Hwang, Hwang-Ma and Sheu, "Accelerating Diffusions", Annals of Applied Probability 15 (2005).
    """

    noise: NonNegativeFloat = 0.01
    """The deviation of the noise (sigma); sqrt(2) samples exp(-f)."""
    rotation: float | list[list[float]] = 1.0
    """J as a matrix, or a number g for g [[0, 1], [-1, 0]] on each pair of parameters."""

    def check(self, federation: Federation) -> dict[str, str]:
        if isinstance(self.rotation, list):
            matrix = as_tensor(self.rotation, len(federation.start), "strategy.rotation")
            if not torch.allclose(matrix, -matrix.T):
                raise InputError("strategy.rotation: it must be antisymmetric. Correct it.")
        elif len(federation.start) == 1 and self.rotation not in (0, 1):
            logger.warning("strategy.rotation has no effect: the model has one parameter.")
        return {}

    def aggregate(self, server: Server, replies: Replies) -> Aggregate:
        step = replies.each("step")
        if isinstance(self.rotation, list):
            turned = times(torch.tensor(self.rotation, dtype=step.dtype), step)
        else:
            turned, paired = torch.zeros_like(step), step.shape[1] // 2 * 2
            turned[:, 0:paired:2] = self.rotation * step[:, 1:paired:2]
            turned[:, 1:paired:2] = -self.rotation * step[:, 0:paired:2]
        move = step - turned + brownian(server, self.noise, step)
        return publish(server, replies, server.rows("models", replies.clients) + move)
