"""`fedsim export`: the model, its scaling and its decision as one program of `torch.export`."""

import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.core.errors import InputError
from fedsim.core.storage.atomic import atomic_folder
from fedsim.core.storage.documents import write_json
from fedsim.core.storage.tensor_files import save_tensors
from fedsim.data.spec import DataSpec
from fedsim.experiments.serving.predictor import Predictor

_TRIED_SIZES = (1, 2, 9)


class _Whole(nn.Module):
    """From inputs in the data's own units to `Predictor.decide`."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self._predictor, self.module = predictor, predictor.model.module

    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        spec, model = self._predictor.spec, self._predictor.model
        if spec.fill:
            inputs = torch.where(
                inputs.isnan(), torch.tensor(spec.fill, dtype=inputs.dtype), inputs
            )
        if spec.kind != "tokens":
            mean, std = spec.input_scaling.affine(inputs.dim())
            inputs = ((inputs / spec.input_scaling.divisor - mean) / std).to(model.layout.dtype)
        count = inputs.shape[0]
        targets = (
            torch.zeros(count, dtype=torch.int64)
            if spec.classes
            else torch.zeros(count, spec.outputs)
        )
        return self._predictor.decide(model.task.call(self.module, inputs, targets))


def export(predictor: Predictor, out: Path) -> None:
    spec = predictor.spec
    if spec.kind == "structured":
        raise InputError(
            "A model with several inputs is not exported. The run's model.safetensors, and with "
            "LoRA its adapter/, load into the model's own library as they are."
        )
    predictor.model.set_mode(False, 2)
    program = _traced(_Whole(predictor), spec)
    cautions = "\n".join(predictor.run.cautions(predictor.client))
    with atomic_folder(out) as folder:
        # The program may travel without the rest of the folder.
        notes = {"CAUTION.txt": cautions} if cautions else None
        torch.export.save(program, folder / "model.pt2", extra_files=notes)
        state = predictor.model.module.state_dict()
        save_tensors(
            folder / "model.safetensors", {n: v for n, v in state.items() if isinstance(v, Tensor)}
        )
        write_json(folder / "preprocessing.json", _description(predictor))
        if cautions:
            (folder / "CAUTION.txt").write_text(cautions + "\n", encoding="utf-8")
        shutil.copyfile(Path(__file__).with_name("standalone.py"), folder / "predict.py")


@torch.no_grad()
def _traced(whole: _Whole, spec: DataSpec) -> Any:
    """It is kept only if it agrees with the module on other inputs, in batches of other sizes."""
    try:
        with warnings.catch_warnings(action="ignore"):
            batch = ({0: torch.export.Dim.DYNAMIC},)
            program = torch.export.export(whole, (_examples(spec, 4),), dynamic_shapes=batch)
        for size in _TRIED_SIZES:
            inputs = _examples(spec, size)
            torch.testing.assert_close(
                program.module()(inputs), whole(inputs), rtol=1e-4, atol=1e-4
            )
    except Exception as error:
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise InputError(
            f"torch.export cannot capture this module ({cause}). Copy its source and the run's "
            "model.safetensors instead; run.json has the scaling."
        ) from error
    return program


def _examples(spec: DataSpec, count: int) -> Tensor:
    generator, shape = torch.Generator().manual_seed(count), (count, *spec.input_shape)
    if spec.kind == "tokens":
        return torch.randint(max(2, len(spec.vocabulary)), shape, generator=generator)
    return spec.input_scaling.undo(torch.randn(shape, generator=generator, dtype=torch.float64))


def _description(predictor: Predictor) -> dict[str, Any]:
    spec, data = predictor.spec, predictor.data
    is_deep = data["name"] == "folder" and spec.input_scaling.divisor != 255
    described = spec.model_dump(mode="json")
    return described | {
        "numeric_columns": spec.features[: len(spec.features) - spec.indicators],
        "reads_8_bit_images": spec.kind == "image" and spec.pixel_range == (0, 1) and not is_deep,
        "tokens": data.get("tokens", "words"),
        "status": predictor.run.folder.status(),
        "cautions": predictor.run.cautions(predictor.client),
    }
