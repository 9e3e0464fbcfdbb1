"""A split's rows as samples, for inputs that are images, token ids or numbers."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from PIL import ImageOps

from fedsim.core.errors import InputError
from fedsim.data.hub.columns import TOKEN_IDS, Columns, is_image
from fedsim.data.lazy.collation import Collation
from fedsim.data.lazy.reader import Reader
from fedsim.data.samples import IGNORE_INDEX
from fedsim.data.source import Wanted

_SAMPLED_IMAGES = 64


@dataclass(frozen=True)
class Rows:
    inputs: Any
    """The split, with only the columns that the model takes."""
    column: str
    targets: Any
    """None if token ids are their own."""
    mode: str | None
    size: int | None

    @classmethod
    def of(
        cls, split: Any, columns: Columns, targets: Any, mode: str | None, size: int | None
    ) -> Self:
        inputs = split.select_columns([columns.input, *columns.companions])
        return cls(inputs, columns.input, targets, mode, size)

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int) -> Any:
        row = self.inputs[index]
        target = _own_labels(row) if self.targets is None else self.targets[index]
        if self.column == TOKEN_IDS:
            # Given under this name, labels for each token are scored as transformers does.
            has_token_labels = np.asarray(target).dtype.kind == "i" and np.ndim(target)
            return row | {"labels": target} if has_token_labels else (row, target)
        value = row[self.column]
        if self.mode is not None:
            value = value.convert(self.mode)
            value = ImageOps.fit(value, (self.size, self.size)) if self.size else value
        return value, target


def image_mode(train: Any, column: str, wanted: Wanted) -> str | None:
    """Pillow's, to which every image is converted."""
    if not is_image(train.features[column]):
        return None
    if wanted.spec is not None:
        return "L" if wanted.spec.input_shape[:1] == (1,) else "RGB"
    rows = np.linspace(0, len(train) - 1, _SAMPLED_IMAGES).astype(int).tolist()
    reader = Reader(train, Collation())
    modes = {reader.sample(row)[column].mode for row in rows}
    if deep := [mode for mode in modes if mode.startswith(("I", "F"))]:
        raise InputError(
            f"data.input: the images have more than 8 bits ({deep[0]}). Save them in folders "
            'for data.name = "folder", which keeps their depth.'
        )
    return "L" if modes <= {"1", "L", "LA"} else "RGB"


def _own_labels(row: dict[str, Any]) -> Any:
    return np.where(row.get("attention_mask", 1), row[TOKEN_IDS], IGNORE_INDEX)
