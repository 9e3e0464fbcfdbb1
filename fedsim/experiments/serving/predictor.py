"""A run's final model, with what turns its outputs into the data's own labels or units."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedsim.core.errors import InputError
from fedsim.data.dataset import Dataset
from fedsim.data.remote import made_up_samples
from fedsim.data.source import Tokenizer
from fedsim.data.spec import DataSpec
from fedsim.experiments.runs.saved_model import SavedModel, model_scenario, stored_weights
from fedsim.experiments.runs.trust import Consent
from fedsim.models.assembly import assemble
from fedsim.training.model import Model
from fedsim.training.tasks import Classification, Regression


@dataclass(frozen=True)
class Predictor:
    model: Model
    spec: DataSpec
    data: dict[str, Any]
    """The scenario's `[data]`."""
    tokenizer: Tokenizer | None
    format: int
    saved: SavedModel

    @classmethod
    def of(cls, path: Path, module: str | None, consent: Consent) -> "Predictor":
        """`module` is a "file.py:function" in place of the run's own."""
        saved = SavedModel.of(path, consent)
        folder, spec = saved.folder, saved.spec
        if spec.positions or spec.kind == "objective" or not spec.outputs:
            raise InputError(
                f"{path} has no one label or row of numbers for each input. Use its module, from "
                "`fedsim.load_model`."
            )
        scenario = model_scenario(folder, consent, {} if module is None else {"model": module})
        weights = stored_weights(folder, folder.model, "`fedsim resume` writes it again.")
        data = Dataset(spec, made_up_samples(spec), {}, None)
        model = assemble(
            scenario.model, scenario.loss, data, scenario.seed, weights, folder.format()
        ).model
        saved.mention_cautions()
        task = model.task
        if not (
            isinstance(task, Classification | Regression)
            and (task.decision or task.gives_predictions)
        ):
            raise InputError(
                f"The loss of {path} does not say which prediction an output stands for. Use its "
                "module, from `fedsim.load_model`."
            )
        with folder.reading():
            section = folder.read_scenario()["data"]
        return cls(model, spec, section, scenario.model.tokenizer(), folder.format(), saved)

    @property
    def gives_probabilities(self) -> bool:
        """Only under the usual cross-entropy is a softmax known to be one."""
        return isinstance(self.model.task, Classification) and self.model.task.user_loss is None

    def decide(self, outputs: Any) -> dict[str, Tensor]:
        """`prediction`: each class's number, or `[n, targets]`; and perhaps `probabilities`."""
        task = self.model.task
        assert isinstance(task, Classification | Regression)
        scores = task.scores(outputs)
        if task.decision is not None:
            labels = task.decision.labels(scores)
            found = {
                "prediction": labels.flatten()
                if self.spec.classes
                else labels.view(labels.shape[0], -1)
            }
            return found | (
                {"probabilities": scores.softmax(dim=1)} if self.gives_probabilities else {}
            )
        rows = scores.reshape(scores.shape[0], -1).to(torch.float64)
        return {"prediction": self.spec.target_scaling.undo(rows)}
