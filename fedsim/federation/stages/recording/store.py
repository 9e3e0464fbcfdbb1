"""Recorded updates, and apart from them the truth, in the run folder."""

import re
from pathlib import Path

from torch import Tensor

from fedsim.core.storage.tensor_files import save_tensors
from fedsim.core.tensor_groups import group
from fedsim.experiments.run_folder import RunFolder
from fedsim.federation.messages import TRUTH, UPDATE

_NAME = re.compile(r"round-(\d+)-client-(\d+)\.safetensors")


def update_path(folder: RunFolder, round: int, client: int) -> Path:
    return folder.update(round, client)


def truth_path(folder: RunFolder, round: int, client: int) -> Path:
    return folder.truth / update_path(folder, round, client).name


def recorded(folder: RunFolder) -> list[tuple[int, int]]:
    """Each (round, client) that has an update."""
    names = (_NAME.fullmatch(path.name) for path in folder.updates.glob("*"))
    return sorted((int(name[1]), int(name[2])) for name in names if name)


def save_records(folder: RunFolder, round: int, attachments: dict[str, Tensor]) -> None:
    for kind, place in ((UPDATE, update_path), (TRUTH, truth_path)):
        records = group(attachments, kind)
        for client in {key.partition("/")[0] for key in records}:
            path = place(folder, round, int(client))
            path.parent.mkdir(exist_ok=True)
            save_tensors(path, group(records, client))
