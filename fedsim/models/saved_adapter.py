"""A run's adapter, as peft's own loaders read it."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedsim.core.storage.atomic import atomic_folder
from fedsim.core.storage.documents import read_document
from fedsim.models.pretrained.hub import local_folder


@contextmanager
def saving_adapter(module: Any, folder: Path) -> Iterator[Path]:
    """Yields the saved files' folder, which takes the place of `folder` once the caller is done."""
    shutil.rmtree(folder, ignore_errors=True)
    with atomic_folder(folder) as partial:
        # Left to itself, peft would ask the hub whether the vocabulary has changed.
        module.save_pretrained(str(partial), save_embedding_layers=_has_own_embeddings(module))
        yield partial


def _has_own_embeddings(module: Any) -> bool:
    """Whether they were trained or resized, so that the base model's files no longer hold them."""
    base, adapter = module.get_base_model(), module.active_peft_config
    size = getattr(getattr(base, "config", None), "vocab_size", None)
    if size is None or not hasattr(base, "get_input_embeddings"):
        return False
    if any(value.requires_grad for value in base.get_input_embeddings().parameters(recurse=False)):
        return True
    source = local_folder(adapter.base_model_name_or_path or "", adapter.revision)
    stored = {} if source is None else read_document(source / "config.json")
    return bool(stored.get("vocab_size", size) != size)
