"""Matching the arrays of a file to a trained model's inputs."""

import zipfile
from pathlib import Path

import numpy as np

from fedsim.core.errors import InputError, abridge
from fedsim.core.limits import require_memory
from fedsim.data.arrays.layout import Array
from fedsim.data.arrays.npz_files import opened
from fedsim.data.spec import DataSpec, InputForm
from fedsim.data.split_files import DataFile


def load_arrays(path: Path) -> dict[str, Array]:
    """Those of an .npz file by name, or that of a .npy file."""
    if zipfile.is_zipfile(path):
        with opened(DataFile(path, None, "")) as arrays:
            require_memory(2 * arrays.unpacked_size, str(path), "Give it in parts.")
            return {name: arrays.read(name) for name in arrays.names}
    try:
        return {"": np.load(path, allow_pickle=False)}
    except (ValueError, OSError, EOFError, MemoryError) as error:
        raise InputError(
            f"{path} holds no arrays of numbers. Write it with numpy.save or numpy.savez."
        ) from error


def matched_arrays(stored: dict[str, Array], spec: DataSpec, path: Path) -> list[Array]:
    """An array for each of `spec.input_forms`: by name, or if the inputs have none, in order."""
    forms, layout = spec.input_forms, spec.array_layout
    names = [form.name for form in forms if form.name]
    if names and (len(stored) > 1 or len(forms) > 1):
        arrays = [stored[name] for name in names if name in stored]
    else:
        arrays = list(stored.values())
    if layout is not None:
        arrays = [layout.arranged(own) if layout.fits(own) else own for own in arrays]
    are_alike = len(arrays) == len(forms) and len({own.shape[:1] for own in arrays}) == 1
    if are_alike and all(_fits(own, form, spec) for own, form in zip(arrays, forms, strict=True)):
        return arrays
    found = abridge(_described(name, str(own.dtype), own.shape) for name, own in stored.items())
    raise InputError(f"{path} has {found}. Give {wanted_arrays(spec)}.")


def wanted_arrays(spec: DataSpec) -> str:
    forms, described = spec.input_forms, []
    for form in forms:
        kind = "finite numbers" if "float" in form.dtype else "whole numbers"
        described.append(_described(form.name if forms[1:] else None, kind, ("n", *form.shape)))
    return f"a {'.npz' if forms[1:] else '.npy'} file with {', and '.join(described)}"


def _fits(values: Array, form: InputForm, spec: DataSpec) -> bool:
    if values.dtype.kind not in ("biuf" if "float" in form.dtype else "biu") or not values.size:
        return False
    if spec.kind == "structured":  # its lengths may be others, and a mask may hold infinities
        return values.ndim == len(form.shape) + 1
    is_usable = ~np.isinf(values) if spec.fill else np.isfinite(values)
    return values.shape[1:] == form.shape and bool(is_usable.all())


def _described(name: str | None, kind: str, shape: tuple[int | str, ...]) -> str:
    return f"'{name}', of " * bool(name) + f"{kind} in the shape {list(shape)}"
