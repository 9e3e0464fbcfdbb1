"""How strongly a trained model suggests that it has seen a sample."""

import torch
from torch import Tensor

from fedsim.data.samples import Samples
from fedsim.training.model import Model


@torch.no_grad()
def negative_losses(model: Model, samples: Samples) -> Tensor:
    """Members tend to have the lower loss (Yeom et al., CSF 2018)."""
    task = model.task
    if not task.per_example:
        model.evaluation_batch_size = 1
    each = (
        task.losses(*task.scored_pairs(*batch)) if task.per_example else task.batch_loss(*batch)
        for batch in model.predictions(samples)
    )
    return -torch.cat([losses.reshape(-1) for losses in each])
