"""The part of the model that clients keep, as entries of their state."""

from torch import Tensor

from fedsim.training.layout import Layout
from fedsim.training.sharing import Kept

_PARAMETERS, _BUFFERS = "fedsim.kept.parameters", "fedsim.kept.buffers"


def kept_as_state(kept: Kept) -> dict[str, Tensor]:
    """Nothing where nothing is kept."""
    if not (kept.parameters.numel() or any(flat.numel() for flat in kept.buffers)):
        return {}
    return {_PARAMETERS: kept.parameters, _BUFFERS: kept.buffers.to_vector()}


def kept_in(state: dict[str, Tensor], layout: Layout) -> Kept | None:
    if _PARAMETERS not in state:
        return None
    return Kept(state[_PARAMETERS], layout.buffers_from(state[_BUFFERS]))
