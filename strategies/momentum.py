from torch import Tensor


def gradient_weight(steps: Tensor, momentum: float) -> Tensor:
    """The total weight of the gradients in so many steps of SGD, whose momentum starts at 0."""
    weight: Tensor = (steps - momentum * (1 - momentum**steps) / (1 - momentum)) / (1 - momentum)
    return weight
