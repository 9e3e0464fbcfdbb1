"""The data of flamby-heart.toml and flamby-tcga.toml, prepared as FLamby prepares it.

Ogier du Terrail et al., "FLamby", NeurIPS 2022. The heart disease data is by Janosi, Steinbrunn,
Pfisterer and Detrano; the breast cancer data is from The Cancer Genome Atlas.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

from fedsim import InputError
from fedsim.core.locations import cache_folder
from fedsim.core.storage.text_files import read_text
from fedsim.data.download import download
from fedsim.data.tables.reading import read_table

_UCI = "https://archive.ics.uci.edu/ml/machine-learning-databases/heart-disease/"
_HOSPITALS = {
    "cleveland": "2d91a8ff69cfd9616aa47b59d6f843db",
    "hungarian": "22e96bee155b5973568101c93b3705f6",
    "switzerland": "9a87f7577310b3917730d06ba9349e20",
    "va": "4249d03ca7711e84f4444768c9426170",
}
_MEASUREMENTS, _CHEST_PAIN, _RESTING_ECG, _DIAGNOSIS = [0, 1, 3, 4, 5, 7, 8, 9], 2, 6, 13
_FLAMBYS_FOLDER = "flamby/datasets/fed_tcga_brca in FLamby's repository"

Pair = tuple[Tensor, Tensor]


def heart_disease(path: str | None = None) -> dict[str, Any]:
    """Each hospital scales its own rows. The pooled test set is scaled by all training rows."""
    folder = Path(path) if path else cache_folder("heart-disease")
    if path is None:
        download(_UCI, {f"processed.{name}.data": md5 for name, md5 in _HOSPITALS.items()}, folder)
    splits = {name: _split(*_patients(folder / f"processed.{name}.data")) for name in _HOSPITALS}
    train, test = ({name: pair[part] for name, pair in splits.items()} for part in (0, 1))
    return {
        "train": _pooled([_scaled(own, like=own) for own in train.values()]),
        "client": [name for name, (inputs, _) in train.items() for _ in inputs],
        "test": _scaled(_pooled([*test.values()]), like=_pooled([*train.values()])),
        "test_sets": {name: _scaled(own, like=train[name]) for name, own in test.items()},
    }


def _patients(file: Path) -> Pair:
    """The complete rows, once the three columns that most hospitals lack are left out."""
    if not file.is_file():
        raise InputError(
            f"data.path: there is no {file}. Get it from {_UCI}, or leave the key out."
        )
    rows = torch.from_numpy(np.genfromtxt(read_text(file).splitlines(), delimiter=","))
    rows = rows[~rows[:, [*range(10), _DIAGNOSIS]].isnan().any(dim=1)]
    chest_pain = rows[:, [_CHEST_PAIN]] == torch.tensor([2, 3, 4])
    resting_ecg = rows[:, [_RESTING_ECG]] == torch.tensor([1, 2])
    inputs = torch.cat([rows[:, _MEASUREMENTS], chest_pain, resting_ecg], dim=1)
    return inputs.float(), (rows[:, _DIAGNOSIS] > 0).long()


def _split(inputs: Tensor, labels: Tensor) -> tuple[Pair, Pair]:
    strata = labels.numpy() if labels.bincount(minlength=2).min() > 2 else None
    rows = np.arange(len(labels))
    parts = train_test_split(
        rows, train_size=0.66, test_size=1 - 0.66, random_state=43, stratify=strata
    )
    train, test = map(np.sort, parts)
    return (inputs[train], labels[train]), (inputs[test], labels[test])


def _scaled(samples: Pair, like: Pair) -> Pair:
    return (samples[0] - like[0].mean(dim=0)) / (like[0].std(dim=0) + 1e-9), samples[1]


def _pooled(parts: list[Pair]) -> Pair:
    inputs, targets = map(torch.cat, zip(*parts, strict=True))
    return inputs, targets


def logistic_regression() -> nn.Module:
    return nn.Linear(13, 1)


def logistic_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.binary_cross_entropy_with_logits(logits[:, 0], labels.to(logits.dtype))


def tcga_brca(path: str | None = None) -> dict[str, Any]:
    """A target is whether the patient died, and the days until then or until last seen."""
    patients = read_table(_tcga_file(path, "brca.csv")).columns
    assigned = read_table(_tcga_file(path, "train_test_split.csv")).columns
    folds = dict(zip(assigned["pid"], assigned["fold2"], strict=True))  # such as "train_3"
    split, region = np.array(
        [folds.get(pid, "unused_").split("_") for pid in patients.pop("pid")]
    ).T
    rows = torch.tensor([[float(cell) for cell in column] for column in patients.values()]).T
    train, test = rows[split == "train"], rows[split == "test"]
    return {
        "train": (train[:, :-2], train[:, -2:]),
        "client": region[split == "train"],
        "test": (test[:, :-2], test[:, -2:]),
    }


def _tcga_file(path: str | None, name: str) -> Path:
    found = sorted(Path(path).glob(f"**/{name}")) if path else []
    if not found:
        raise InputError(
            f"data.path: name a folder with {name}, such as {_FLAMBYS_FOLDER}. Its terms of use "
            "forbid trying to identify the patients."
        )
    return found[0]


def cox_model() -> nn.Module:
    return nn.Linear(39, 1)


def cox_loss(risks: Tensor, outcomes: Tensor) -> Tensor:
    """The negative partial log-likelihood, among the patients of the batch."""
    died, days = outcomes.unbind(dim=1)
    is_at_risk = days[None, :] >= days[:, None]
    totals = risks.T.masked_fill(~is_at_risk, -torch.inf).logsumexp(dim=1)
    return (died * (totals - risks[:, 0])).mean()


def concordance(risks: Tensor, outcomes: Tensor) -> Tensor:
    """Harrell's: of the pairs in which one is known to have died first, those ranked so."""
    died, days = outcomes[:, 0].bool(), outcomes[:, 1]
    outlives = (days[None, :] > days[:, None]) | ((days[None, :] == days[:, None]) & ~died[None, :])
    is_ranked = (1 + (risks - risks.T).sign()) / 2
    return is_ranked[died[:, None] & outlives].mean()
