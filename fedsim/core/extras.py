"""Importing the libraries that only some scenarios need."""

from importlib import import_module
from typing import Any

from fedsim.core.errors import InputError

_EXTRAS = {
    "datasets": "datasets",
    "flwr_datasets": "datasets",
    "huggingface_hub": "hf",
    "peft": "hf",
    "timm": "vision",
    "torchvision": "vision",
    "transformers": "hf",
}


def import_extra(module: str, key: str) -> Any:
    """The module that the scenario's `key` needs."""
    package = module.partition(".")[0]
    install = f"pip install '.[{_EXTRAS[package]}]'"
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{key}: this needs {package}, and {error.name or 'a part of it'} is not installed. In "
            f"fedsim's folder, run: {install}"
        ) from error
    except (ImportError, RuntimeError, OSError) as error:
        raise InputError(
            f"{key}: {package} is installed and fails to import ({error}). It must be built for "
            f"this PyTorch. In fedsim's folder, in a new environment, run: {install}"
        ) from error
