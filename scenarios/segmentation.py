"""The data, the model and the metric of segmentation.toml, as a user would write them."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import Dataset

BACKGROUND, UNSURE = 10, -100


class Scenes(Dataset[tuple[Tensor, Tensor]]):
    """Two digits at random places, one in each half. Faint pixels are not scored."""

    def __init__(self, digits: Tensor, labels: Tensor) -> None:
        self.digits, self.labels = digits, labels

    def __len__(self) -> int:
        return len(self.digits)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image, mask = torch.zeros(1, 12, 24), torch.full((12, 24), BACKGROUND)
        for half, digit in enumerate((index, index - 1)):
            top, left = torch.randint(5, (2,)).tolist()
            rows, columns = slice(top, top + 8), slice(12 * half + left, 12 * half + left + 8)
            image[0, rows, columns] = ink = self.digits[digit]
            mask[rows, columns][ink > 0] = UNSURE
            mask[rows, columns][ink > 0.25] = self.labels[digit]
        return image, mask


def scenes() -> tuple[Scenes, Scenes]:
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    digits = pixels.view(-1, 8, 8).float() / 16
    return Scenes(digits[:1500], labels[:1500]), Scenes(digits[1500:], labels[1500:])


def network(width: int = 32) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, dilation in ((1, 1), (width, 2), (width, 3)):
        convolution = nn.Conv2d(inputs, width, 3, padding=dilation, dilation=dilation)
        layers += [convolution, nn.GroupNorm(4, width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(width, BACKGROUND + 1, 1))


def mean_iou(scores: Tensor, targets: Tensor) -> Tensor:
    """It gets a row for each scored pixel of the whole test set."""
    classes = torch.arange(scores.shape[1])
    found, true = scores.argmax(dim=1)[:, None] == classes, targets[:, None] == classes
    return ((found & true).sum(dim=0) / (found | true).sum(dim=0)).nanmean()
