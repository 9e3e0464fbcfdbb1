"""Several groups of named tensors in one flat mapping, as messages and files need them."""

from torch import Tensor


def flatten(**groups: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        f"{prefix}/{name}": value
        for prefix, tensors in groups.items()
        for name, value in tensors.items()
    }


def group(flat: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {
        key.removeprefix(f"{prefix}/"): value
        for key, value in flat.items()
        if key.startswith(f"{prefix}/")
    }
