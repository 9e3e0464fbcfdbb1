"""Recorded updates, and apart from them the truth, in the run folder."""

import re
from pathlib import Path

from torch import Tensor
from torch.nn import functional

from fedsim.core.storage.tensor_files import save_tensors
from fedsim.core.tensor_groups import group
from fedsim.data.samples import IGNORE_INDEX, Collated
from fedsim.federation.messages import TRUTH, UPDATE

NO_TOKEN = -1
"""Fills up the row of a text that a pretrained model's tokeniser encoded."""

_NAME = re.compile(r"round-(\d+)-client-(\d+)\.safetensors")


def update_path(run: Path, round: int, client: int) -> Path:
    return run / "updates" / f"round-{round}-client-{client}.safetensors"


def truth_path(run: Path, round: int, client: int) -> Path:
    return run / "truth" / update_path(run, round, client).name


def reference_path(run: Path) -> Path:
    return run / "truth" / "reference.safetensors"


def recorded(run: Path) -> list[tuple[int, int]]:
    """Each (round, client) that has an update."""
    names = (_NAME.fullmatch(path.name) for path in run.glob("updates/*"))
    return sorted((int(name[1]), int(name[2])) for name in names if name)


def as_truth(batch: Collated, length: int | None) -> dict[str, Tensor]:
    """Samples as they are stored: one tensor of inputs, and one of labels.

    `length` is the data specification's `text_length`.
    """
    inputs, labels = batch.map(Tensor.cpu)
    if length:
        ids = inputs["input_ids"].where(inputs["attention_mask"].bool(), NO_TOKEN)
        inputs = functional.pad(ids, (0, length - ids.shape[1]), value=NO_TOKEN)
        if labels.dim() > 1 and not labels.is_floating_point():
            labels = functional.pad(labels, (0, length - labels.shape[1]), value=IGNORE_INDEX)
    return {"inputs": inputs, "labels": labels}


def save_records(run: Path, round: int, attachments: dict[str, Tensor]) -> None:
    for kind, place in ((UPDATE, update_path), (TRUTH, truth_path)):
        records = group(attachments, kind)
        for client in {key.partition("/")[0] for key in records}:
            path = place(run, round, int(client))
            path.parent.mkdir(exist_ok=True)
            save_tensors(path, group(records, client))
