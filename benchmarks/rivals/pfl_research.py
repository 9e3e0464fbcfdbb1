"""pfl-research's simulated back end and FedAvg, in one process: python THIS WORKLOAD FOLDER"""

import sys

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset, get_user_sampler
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from workloads import DEVICE, LEARNING_RATE, WORKLOADS, report_accuracy, round_done, share
from zoo import network

workload, folder = WORKLOADS[sys.argv[1]], sys.argv[2]
torch.manual_seed(0)
module = network(workload.model).to(DEVICE)
module.loss = lambda x, y, eval=False: torch.nn.functional.cross_entropy(module(x), y)
module.metrics = lambda x, y, eval=True: {"loss": Weighted(module.loss(x, y).item(), 1)}


class Clock(TrainingProcessCallback):
    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        round_done()
        return False, Metrics()


users = FederatedDataset(
    lambda user: Dataset(share(folder, workload, user)),
    get_user_sampler("minimize_reuse", list(range(workload.clients))),
)
FederatedAveraging().run(
    # It evaluates in the first round whatever the frequency, and that round is not timed.
    NNAlgorithmParams(
        central_num_iterations=workload.rounds,
        evaluation_frequency=10**6,
        train_cohort_size=workload.cohort,
        val_cohort_size=None,
    ),
    SimulatedBackend(users, None),
    PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(module.parameters(), 1.0)),
    NNTrainHyperParams(
        local_num_epochs=1, local_learning_rate=LEARNING_RATE, local_batch_size=workload.batch_size
    ),
    NNEvalHyperParams(local_batch_size=None),
    [Clock()],
    send_metrics_to_platform=False,
)
report_accuracy(module, folder)
