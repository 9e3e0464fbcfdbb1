"""`fedsim export`: the model, its scaling and its decision as one program of `torch.export`."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from fedsim.core.errors import InputError
from fedsim.core.storage.atomic import atomic_folder
from fedsim.core.storage.documents import write_json
from fedsim.core.storage.tensor_files import save_tensors
from fedsim.data.spec import DataSpec, InputForm
from fedsim.data.tokenizer import Tokenizer
from fedsim.experiments.serving.new_inputs import Batch
from fedsim.experiments.serving.onnx_model import OnnxModel
from fedsim.experiments.serving.predictor import Predictor
from fedsim.experiments.serving.script import write_script
from fedsim.experiments.serving.whole_model import WholeModel

_TRACED_SIZE, _TRIED_SIZES = 4, (1, 2, 9)
_TOLERANCE = 1e-4


@torch.no_grad()
def export(predictor: Predictor, out: Path, onnx: bool = False) -> None:
    """A program is kept only if it agrees with the module on other inputs, in other batch sizes."""
    spec, whole = predictor.spec, predictor.whole_model()
    cautions = "\n".join(predictor.run.cautions(predictor.client))
    remedy = "Copy its source and the run's model.safetensors instead; run.json has the scaling."
    with _blamed("torch.export cannot capture this module", remedy):
        program = _traced(whole, spec)
        _require_agreement(program.module(), whole, spec)
    with atomic_folder(out) as folder:
        # A program may travel without the rest of the folder, so each holds the cautions.
        notes = {"CAUTION.txt": cautions} if cautions else {}
        torch.export.save(program, folder / "model.pt2", extra_files=notes)
        if onnx:
            outputs = list(whole(*_examples(spec, _TRACED_SIZE)))
            with _blamed(
                "--onnx: ONNX cannot hold this module", "Leave --onnx out, for model.pt2."
            ):
                names = _input_names(spec)
                saved = OnnxModel.save(program, names, outputs, notes, folder / "model.onnx")
                _require_agreement(saved, whole, spec)
        state = predictor.model.module.state_dict()
        save_tensors(
            folder / "model.safetensors", {n: v for n, v in state.items() if isinstance(v, Tensor)}
        )
        write_json(folder / "preprocessing.json", _description(predictor))
        if cautions:
            (folder / "CAUTION.txt").write_text(cautions + "\n", encoding="utf-8")
        if predictor.tokenizer is not None:
            _save_tokenizer(predictor.tokenizer, folder / "tokenizer")
        write_script(folder, spec)


@contextmanager
def _blamed(what: str, remedy: str) -> Iterator[None]:
    """The exporters' errors run over pages, and their warnings are about their own insides."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        line = next(iter(str(cause).strip().splitlines()), type(cause).__name__)
        raise InputError(f"{what} ({line[:300]}). {remedy}") from error


def _traced(whole: WholeModel, spec: DataSpec) -> ExportedProgram:
    """Of a structured sample, every axis stays free unless the module needs its size."""
    inputs, shapes = _examples(spec, _TRACED_SIZE), torch.export.ShapesCollection()
    for values in inputs:
        free = range(1, values.dim()) if spec.kind == "structured" else ()
        shapes[values] = {0: Dim.DYNAMIC} | dict.fromkeys(free, Dim.AUTO)
    return torch.export.export(whole, inputs, dynamic_shapes=shapes.dynamic_shapes(whole, inputs))


def _require_agreement(program: Callable[..., Any], whole: WholeModel, spec: DataSpec) -> None:
    for size in _TRIED_SIZES:
        inputs = _examples(spec, size, length=min(size, spec.text_length or 0))
        found, wanted = program(*inputs), whole(*inputs)
        if "probabilities" in wanted:  # a tie may fall either way
            found, wanted = found["probabilities"], wanted["probabilities"]
        scale = 1.0 if spec.classes else max(spec.target_scaling.std)
        torch.testing.assert_close(
            found, wanted, rtol=_TOLERANCE, atol=_TOLERANCE * scale, equal_nan=True
        )


def _examples(spec: DataSpec, count: int, length: int = 0) -> Batch:
    """With `length`, texts have so many tokens."""
    generator, forms = torch.Generator().manual_seed(count), spec.input_forms

    def example(form: InputForm) -> Tensor:
        shape, dtype = (count, *((length,) if length else form.shape)), getattr(torch, form.dtype)
        if dtype.is_floating_point:
            values = torch.randn(shape, generator=generator, dtype=dtype)
            return values if forms[1:] else spec.input_scaling.undo(values).to(dtype)
        values = torch.randint(max(2, len(spec.vocabulary)), shape, generator=generator)
        if spec.kind == "structured":  # a one is a token id, a length, and a mask's first entry
            values.view(count, -1)[:, 0] = 1
        return values.to(dtype)

    return tuple(map(example, forms))


def _save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """It pads as training did, although a decoder's own has no padding, or pads on the left."""
    own = copy.deepcopy(tokenizer.own)
    own.pad_token_id = tokenizer.padding
    own.padding_side = own.init_kwargs["padding_side"] = "right"
    own.save_pretrained(folder)


def _input_names(spec: DataSpec) -> list[str]:
    forms = spec.input_forms
    return [form.name or (f"inputs_{n}" if forms[1:] else "inputs") for n, form in enumerate(forms)]


def _description(predictor: Predictor) -> dict[str, Any]:
    spec = predictor.spec
    forms = zip(_input_names(spec), spec.input_forms, strict=True)
    return spec.model_dump(mode="json") | {
        "model_inputs": [form.model_dump() | {"name": name} for name, form in forms],
        "numeric_columns": spec.numeric_columns,
        "status": predictor.run.folder.status(),
        "cautions": predictor.run.cautions(predictor.client),
    }
