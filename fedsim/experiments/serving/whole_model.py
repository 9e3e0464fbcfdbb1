"""The scaling, the trained module and the decision, as the one module that serves a run."""

from typing import Any

import torch
from torch import Tensor, nn

from fedsim.data.samples import floats_as
from fedsim.data.spec import DataSpec
from fedsim.training.model import Model
from fedsim.training.tasks import Classification, Regression


class WholeModel(nn.Module):
    """It takes a tensor for each of `DataSpec.input_forms`, in the data's own units.

    It returns `prediction`: each class's number, or `[n, targets]`. Under the usual cross-entropy,
    whose softmax is known to be one, it returns `probabilities` too.
    """

    def __init__(self, model: Model, spec: DataSpec) -> None:
        super().__init__()
        assert isinstance(model.task, Classification | Regression)
        self.module, self._task, self._spec = model.module, model.task, spec
        self._dtype, self._forms = model.layout.dtype, spec.input_forms

    def forward(self, *inputs: Tensor) -> dict[str, Tensor]:
        count, spec = inputs[0].shape[0], self._spec
        # A module that wants the targets, to return its loss, gets zeros.
        if spec.classes:
            targets = torch.zeros(count, dtype=torch.int64)
        else:
            targets = torch.zeros(count, spec.outputs, dtype=self._dtype)
        outputs = self._task.call(self.module, self._prepared(inputs), targets)
        return self._decided(self._task.scores(outputs))

    def _prepared(self, inputs: tuple[Tensor, ...]) -> Any:
        if len(inputs) > 1:
            cast = tuple(floats_as(self._dtype, values) for values in inputs)
            names = [form.name for form in self._forms]
            return cast if None in names else dict(zip(names, cast, strict=True))
        (values,), spec = inputs, self._spec
        if spec.fill:
            values = torch.where(values.isnan(), values.new_tensor(spec.fill), values)
        if values.is_floating_point() or values.dtype == torch.uint8:
            return spec.input_scaling.apply(values, self._dtype)
        return values

    def _decided(self, scores: Tensor) -> dict[str, Tensor]:
        task, count = self._task, scores.shape[0]
        if task.decision is None:
            rows = scores.reshape(count, -1).to(torch.float64)
            return {"prediction": self._spec.target_scaling.undo(rows)}
        labels = task.decision.labels(scores)
        found = {"prediction": labels.flatten() if self._spec.classes else labels.view(count, -1)}
        if isinstance(task, Classification) and task.user_loss is None:
            found["probabilities"] = scores.softmax(dim=1)
        return found
