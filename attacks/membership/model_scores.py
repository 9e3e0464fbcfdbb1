"""How strongly a trained model suggests that it has seen a sample."""

import torch
from torch import Tensor

from fedsim.data.samples import Samples
from fedsim.training.model import Model

from ..cases.space import InputSpace


@torch.no_grad()
def negative_losses(model: Model, space: InputSpace, samples: Samples) -> Tensor:
    """Members tend to have the lower loss (Yeom et al., CSF 2018)."""
    task, each = model.task, []
    is_batched = task.per_example and not space.spec.positions
    size = model.evaluation_size if is_batched else 1
    model.set_mode(False, size)
    for inputs, targets in zip(*(part.split(size) for part in samples.tensors), strict=True):
        outputs = task.call(model.module, space.to_model(inputs.clone()), targets)
        if is_batched:
            each.append(task.losses(*task.scored_pairs(outputs, targets)))
        else:
            each.append(task.batch_loss(outputs, targets).reshape(1))
    return -torch.cat(each)
