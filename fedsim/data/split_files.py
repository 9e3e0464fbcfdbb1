"""Which split and which client each file of a folder is for, by the words in its path."""

import logging
import re
from pathlib import Path
from typing import NamedTuple

from fedsim.core.errors import InputError, abridge
from fedsim.data.labels import label_order

logger = logging.getLogger(__name__)

SPLIT_NAMES = {
    "training": "train",
    "train": "train",
    "testing": "test",
    "test": "test",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
}
_NOT_DATA = (".", "~$", "_")  # hidden files, Excel's locks, and Spark's markers
_SPLIT_WORD = re.compile(rf"(?i)[\W_]*(?<![^\W\d_])({'|'.join(SPLIT_NAMES)})(?![^\W\d_])")


class DataFile(NamedTuple):
    path: Path
    split: str | None
    """None if its path does not say."""
    client: str
    """The rest of its path, which may be nothing."""


def data_files(path: Path, suffixes: tuple[str, ...]) -> list[DataFile]:
    """A file alone, or those of a folder and of the folders in it."""
    if path.is_file():
        return [DataFile(path, None, "")]
    if not path.is_dir():
        raise InputError(f"data.path: there is no {path}. Check the path.")
    paths = files_in(path, suffixes, "*") + files_in(path, suffixes, "*/*")
    if not paths:
        raise InputError(
            f"data.path: {path} holds no {' or '.join(suffixes)} file. Name such a file, a folder "
            "of them, or the folder that holds train and test."
        )
    files = [_described(found, path, suffixes) for found in _without_leftovers(path, paths)]
    return sorted(files, key=lambda file: (label_order(file.client), file.path))


def files_in(folder: Path, suffixes: tuple[str, ...], pattern: str) -> list[Path]:
    return [
        found
        for found in sorted(folder.glob(pattern))
        if found.name.lower().endswith(suffixes)
        and not any(part.startswith(_NOT_DATA) for part in found.relative_to(folder).parts)
        and not found.is_dir()
    ]


def _without_leftovers(root: Path, paths: list[Path]) -> list[Path]:
    """Beside the data, scripts and people leave folders with earlier copies of it."""
    tops = {path: path.relative_to(root).parts[0] for path in paths}
    splits = {path: SPLIT_NAMES.get(top.lower().partition(".")[0]) for path, top in tops.items()}
    if "train" in splits.values():
        kept = [path for path in paths if splits[path]]
    elif any(path.parent == root for path in paths):
        kept = [path for path in paths if path.parent == root or splits[path]]
    else:
        kept = paths
    if others := sorted({tops[path] for path in set(paths) - set(kept)}):
        logger.warning("%s: not using %s.", root, abridge(others))
    return kept


def _described(path: Path, root: Path, suffixes: tuple[str, ...]) -> DataFile:
    name = path.relative_to(root).as_posix()
    name = name[: -next(len(suffix) for suffix in suffixes if name.lower().endswith(suffix))]
    splits = {SPLIT_NAMES[word.lower()] for word in _SPLIT_WORD.findall(name)}
    if len(splits) > 1:
        raise InputError(
            f"data.path: the name of {path} says both {' and '.join(sorted(splits))}. Rename it."
        )
    return DataFile(path, min(splits, default=None), _SPLIT_WORD.sub("", name).strip("/_-. "))
