"""A model's files, from a folder, the Hugging Face cache or the hub. Never code, never a pickle."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from fedsim.core.errors import InputError
from fedsim.core.extras import import_extra

# The weights, the configuration, and what tokenisers are made of.
_FILES = ["*.safetensors", "*.json", "*.txt", "*.model"]


def model_folder(name: str, revision: str | None = None) -> tuple[Path, str]:
    """The folder, and its origin in words. The hub is asked only for what is not in the cache."""
    if Path(name).is_absolute():
        folder, origin = Path(name), name
        if not folder.is_dir():
            raise InputError(f"model.name: there is no folder {name}. Check the path.")
    else:
        folder = _fetched(name, revision)
        origin = f"{name} at revision {folder.name}"
    if not any(folder.glob("*.safetensors")):
        raise InputError(
            f"model.name: {name} has no weights as safetensors, and fedsim loads no pickles. If "
            "you trust it, load it yourself and save it as safetensors."
        )
    return folder, origin


def local_folder(name: str, revision: str | None) -> Path | None:
    """Where the configuration of a model that the user loaded herself lies on this machine."""
    library = import_extra("transformers", "model.name")
    with suppress(OSError, ValueError):
        found = library.utils.cached_file(
            name, "config.json", revision=revision, local_files_only=True
        )
        return Path(found).parent if found else None
    return None


def _fetched(name: str, revision: str | None) -> Path:
    hub = import_extra("huggingface_hub", "model.name")
    fetch: Callable[..., str] = partial(
        hub.snapshot_download,
        name,
        revision=revision,
        allow_patterns=_FILES,
        ignore_patterns=["*/*"],
    )
    with suppress(Exception):
        if any((cached := Path(fetch(local_files_only=True))).glob("*.safetensors")):
            return cached
    try:
        return Path(fetch())
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:160]
        raise InputError(
            f"model.name: '{name}' is no folder here, and could not be had from the Hugging Face "
            f"hub ({type(error).__name__}: {cause}). Check the name, and your connection."
        ) from error
