"""The base model of a saved adapter, where fedsim gave a checkpoint another head.

peft builds the base from the `config.json` that lies with its weights. So the adapter gets a
folder `base` with the new configuration, and with links to the checkpoint's files.
"""

import shutil
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file

from fedsim.core.storage.documents import read_document, write_json

BASE = "base"
_PEFTS_PREFIX = "base_model.model."


def redirect_to_base(checkpoint: Path, written: Path, final: Path) -> None:
    """The adapter is being put together in `written`, and will lie in `final`."""
    replacements = _shapes(written / "adapter_model.safetensors")
    for file in checkpoint.glob("*.safetensors"):
        shapes, own = _shapes(file), written / BASE / file.name
        fitting = [n for n in shapes if replacements.get(_PEFTS_PREFIX + n, shapes[n]) == shapes[n]]
        if len(fitting) == len(shapes):
            _link(own, file)
        else:  # transformers refuses a file whose head has another size
            with safe_open(file, "pt") as tensors:
                save_file({n: tensors.get_tensor(n) for n in fitting}, own, tensors.metadata())
    for index in checkpoint.glob("*.safetensors.index.json"):
        shutil.copyfile(index, written / BASE / index.name)
    config = written / "adapter_config.json"
    base = {"base_model_name_or_path": str(final.resolve() / BASE), "revision": None}
    write_json(config, read_document(config) | base)


def _shapes(file: Path) -> dict[str, list[int]]:
    with safe_open(file, "pt") as tensors:
        return {name: tensors.get_slice(name).get_shape() for name in tensors.keys()}  # noqa: SIM118


def _link(link: Path, file: Path) -> None:
    try:
        link.symlink_to(file)
    except OSError:  # Windows allows links only to some users
        shutil.copyfile(file, link)
