"""Scoring a reconstruction against the truth, after pairing them optimally."""

from collections import Counter

import numpy as np
import torch
from torch import Tensor

from fedsim.data.pairing import assign_nearest

_MIN_ERROR = 1e-10  # caps PSNR at 100 dB
_SSIM_WINDOW = 7


def pairing(found: Tensor, truth: Tensor) -> Tensor:
    """For each true sample, the guess that is its partner under the least total squared error."""
    rows = (samples.flatten(1).double().numpy() for samples in (truth, found))
    return torch.from_numpy(assign_nearest(*rows))


def score_inputs(found: Tensor, truth: Tensor, images: bool) -> dict[str, float]:
    """Mean scores. Images lie in [0, 1]; other inputs are as the model takes them."""
    paired = found[pairing(found, truth)].double()
    errors = (paired - truth.double()).square().flatten(1).mean(dim=1)
    if not images:
        return {"mse": errors.mean().item()}
    return {
        "psnr": (-10 * errors.clamp(min=_MIN_ERROR).log10()).mean().item(),
        **_ssim(paired, truth.double()),
        "mse": errors.mean().item(),
    }


def label_accuracy(found: Tensor, truth: Tensor) -> float:
    """The share of the true labels that were counted, whichever samples they went to."""
    return (Counter(found.tolist()) & Counter(truth.tolist())).total() / len(truth)


def score_words(found: Tensor, truth: Tensor) -> dict[str, float]:
    used = truth.unique()
    right = int(torch.isin(found, used).sum())
    return {"word_precision": right / max(len(found), 1), "word_recall": right / len(used)}


def _ssim(paired: Tensor, truth: Tensor) -> dict[str, float]:
    from skimage.metrics import structural_similarity

    window = min(_SSIM_WINDOW, (min(truth.shape[2:]) - 1) | 1)
    if window < 3:
        return {}
    each = [
        structural_similarity(a.numpy(), b.numpy(), data_range=1, channel_axis=0, win_size=window)
        for a, b in zip(paired, truth, strict=True)
    ]
    return {"ssim": float(np.mean(each))}
