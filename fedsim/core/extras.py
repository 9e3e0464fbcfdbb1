"""Importing the libraries that only some scenarios need."""

from importlib import import_module
from importlib.metadata import requires
from typing import Any

from fedsim.core.errors import InputError

_EXTRAS = {
    "datasets": "datasets",
    "flwr_datasets": "datasets",
    "huggingface_hub": "hf",
    "onnxruntime": "onnx",
    "onnxscript": "onnx",
    "peft": "hf",
    "timm": "vision",
    "torchvision": "vision",
    "transformers": "hf",
}


def install_command(extra: str) -> str:
    """It names the extra's own packages, since fedsim's source folder may not be at hand."""
    requirements = (line.partition("; ") for line in requires("fedsim-lab") or [])
    packages = [package for package, _, marker in requirements if marker == f'extra == "{extra}"']
    return "pip install " + " ".join(f'"{package}"' for package in packages)


def import_extra(module: str, key: str) -> Any:
    """The module that the scenario's `key` needs."""
    package = module.partition(".")[0]
    extra = _EXTRAS[package]
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{key}: this needs {package}, and {error.name or 'a part of it'} is not installed. "
            f"It comes with the extra `{extra}`. Run: {install_command(extra)}"
        ) from error
    except (ImportError, RuntimeError, OSError) as error:
        raise InputError(
            f"{key}: {package} is installed and fails to import ({error}). It must be built for "
            f"this PyTorch. Install fedsim with the extra `{extra}` into a new environment."
        ) from error
