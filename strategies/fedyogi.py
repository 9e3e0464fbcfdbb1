from torch import Tensor

from .fedadam import FedAdam


class FedYogi(FedAdam):
    """FedAvg with Yogi on the server.

    As FedAdam, but the second moment moves additively, so the step size cannot grow abruptly:

        v <- v - (1 - beta2) D^2 sign(v - D^2)

    Limit: its momentum amplifies the values that top-k delays, so where that sends very few it
    settles above FedAvg's loss.

    Reddi et al., "Adaptive Federated Optimization", ICLR 2021.
    """

    def second_moment(self, v: Tensor, squared: Tensor) -> Tensor:
        return v - (1 - self.beta2) * squared * (v - squared).sign()
