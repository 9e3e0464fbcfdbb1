import torch

from fedsim import Aggregate, Replies, Server

from .neighbour_mixing import RobustRule


class Median(RobustRule):
    """Each parameter moves by the median of the clients' steps.

    Yin et al., "Byzantine-Robust Distributed Learning", ICML 2018.
    """

    def aggregate(self, server: Server, replies: Replies) -> Aggregate:
        steps = replies.each("delta") if self.mixing is None else self.steps(replies)
        columns = steps.T.contiguous().numpy()
        columns.sort()  # NumPy sorts with vector instructions, and PyTorch does not
        middle = columns[:, (len(steps) - 1) // 2 : len(steps) // 2 + 1]
        return Aggregate(server.model + torch.from_numpy(middle).double().mean(dim=1))
