from torch import nn

from fedsim import Part, PartialStrategy

from .fedavg import FedAvg


class FedBN(PartialStrategy, FedAvg):
    """FedAvg in which each client keeps its BatchNorm layers.

    Their scales, shifts and running statistics are in no message. The layers are found by their
    class, whatever their names. Without any, this is FedAvg.

    Li et al., "FedBN: Federated Learning on Non-IID Features via Local Batch Normalization",
    ICLR 2021.
    """

    def kept_part(self) -> Part:
        return Part(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
