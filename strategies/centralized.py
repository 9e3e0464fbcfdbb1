from .fedavg import FedAvg


class Centralized(FedAvg):
    """The upper bound: ordinary training on all clients' samples, pooled.

    A round is `client.epochs` passes over all the data, whatever the partition and the cohort.
    The optimiser restarts each round, as a client's does.
    """

    pools_data = True
    takes_efforts = False
