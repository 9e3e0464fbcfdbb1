"""An exported program as an ONNX file, and that file as ONNX Runtime runs it."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.export import ExportedProgram

from fedsim.core.extras import import_extra

_ERRORS_ONLY = 3


def import_runtime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it would report each session to its makers
    import_extra("onnxscript", "--onnx")
    return import_extra("onnxruntime", "--onnx")


@dataclass(frozen=True)
class OnnxModel:
    session: Any
    inputs: list[str]
    outputs: list[str]

    @classmethod
    def save(
        cls,
        program: ExportedProgram,
        inputs: list[str],
        outputs: list[str],
        notes: dict[str, str],
        path: Path,
    ) -> Self:
        runtime = import_runtime()
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists absent libraries
        converted = torch.onnx.export(
            program, input_names=inputs, output_names=outputs, dynamo=True, verbose=False
        )
        assert converted is not None
        for node in converted.model.graph.all_nodes():
            node.metadata_props.clear()  # they hold the paths and lines of the user's source
        converted.model.metadata_props.update(notes)
        converted.save(path)
        runtime.set_default_logger_severity(_ERRORS_ONLY)
        session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
        return cls(session, inputs, outputs)

    def __call__(self, *inputs: Tensor) -> dict[str, Tensor]:
        feed = {name: values.numpy() for name, values in zip(self.inputs, inputs, strict=True)}
        found = self.session.run(self.outputs, feed)
        return dict(zip(self.outputs, map(torch.from_numpy, found), strict=True))
