"""Scoring guesses against the truth, after pairing them optimally."""

from collections import Counter
from statistics import fmean, median

from torch import Tensor

from ..optimisation.assignment import nearest

_MIN_ERROR = 1e-10  # caps PSNR at 100 dB
_PSNR_CAP = 40  # for a mean that a few exact images do not dominate
_SSIM_WINDOW = 7

Scores = dict[str, float]


def score_each(found: Tensor, truth: Tensor, images: bool) -> list[Scores]:
    """For each true sample. Images lie in [0, 1]; other inputs are as the model takes them."""
    return score_pairs(found[nearest(truth, found)], truth, images)


def score_pairs(paired: Tensor, truth: Tensor, images: bool) -> list[Scores]:
    paired, truth = paired.double(), truth.double()
    errors = (paired - truth).square().flatten(1).mean(dim=1)
    if not images:
        return [{"mse": error} for error in errors.tolist()]
    ratios = -10 * errors.clamp(min=_MIN_ERROR).log10()
    return [
        {"psnr": ratio, **_ssim(guess, sample), "mse": error}
        for ratio, error, guess, sample in zip(
            ratios.tolist(), errors.tolist(), paired, truth, strict=True
        )
    ]


def score_inputs(found: Tensor, truth: Tensor, images: bool) -> Scores:
    return _means(score_each(found, truth, images))


def summarise(each: list[Scores]) -> Scores:
    """The means, and the best and the median sample."""
    if "psnr" not in each[0]:
        errors = [scores["mse"] for scores in each]
        return _means(each) | {"best_mse": min(errors), "median_mse": median(errors)}
    ratios = [scores["psnr"] for scores in each]
    capped = fmean(min(ratio, _PSNR_CAP) for ratio in ratios)
    spread = {"psnr_capped": capped, "best_psnr": max(ratios), "median_psnr": median(ratios)}
    return _means(each) | spread


def label_accuracy(found: Tensor, truth: Tensor) -> float:
    """The share of the true labels that were counted, whichever samples they went to."""
    return (Counter(found.tolist()) & Counter(truth.tolist())).total() / len(truth)


def _means(each: list[Scores]) -> Scores:
    return {name: fmean(scores[name] for scores in each) for name in each[0]}


def _ssim(guess: Tensor, truth: Tensor) -> Scores:
    from skimage.metrics import structural_similarity

    window = min(_SSIM_WINDOW, (min(truth.shape[1:]) - 1) | 1)
    if window < 3:
        return {}
    pair = guess.numpy(), truth.numpy()
    return {
        "ssim": float(structural_similarity(*pair, data_range=1, channel_axis=0, win_size=window))
    }
