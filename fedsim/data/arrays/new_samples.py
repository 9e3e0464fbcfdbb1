"""The inputs in a file like those that a run was trained on."""

from pathlib import Path

import numpy as np

from fedsim.core.errors import InputError
from fedsim.data.arrays.layout import Array, ArrayLayout
from fedsim.data.arrays.leaf_files import read_users
from fedsim.data.arrays.npz_files import INPUTS, opened
from fedsim.data.split_files import DataFile

Places = list[dict[str, int | str]]


def inputs_in_npz(path: Path, layout: ArrayLayout) -> tuple[Array, Places]:
    """Those of every split, or the only array."""
    with opened(DataFile(path, None, "")) as arrays:
        keys = list(arrays.unused)
        if len(keys) != 1:
            keys = list(arrays.only("data.input", layout.name, INPUTS).values())
        return _joined({key: arrays.read(key) for key in keys}, "array", path)


def inputs_in_leaf(path: Path) -> tuple[Array, Places]:
    return _joined({user.name: user.inputs for user in read_users(path)}, "user", path)


def _joined(parts: dict[str, Array], called: str, path: Path) -> tuple[Array, Places]:
    parts = {name: values for name, values in parts.items() if values.ndim and len(values)}
    if len({(values.shape[1:], values.dtype == object) for values in parts.values()}) != 1:
        raise InputError(f"{path} holds no inputs, or inputs of several shapes. Save them alike.")
    places: Places = [
        {called: name, "row": row} for name, values in parts.items() for row in range(len(values))
    ]
    return np.concatenate(list(parts.values())), places
