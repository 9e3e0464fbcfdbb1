"""A run's final model, with what turns its outputs into the data's own labels or units."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedsim.core.errors import InputError, abridge
from fedsim.data.source import Tokenizer
from fedsim.data.spec import DataSpec
from fedsim.experiments.runs.stored_run import Client, StoredRun, open_run
from fedsim.experiments.runs.trust import Consent
from fedsim.models.assembly import assemble_without_data
from fedsim.training.model import Model
from fedsim.training.tasks import Classification, Regression


@dataclass(frozen=True)
class Predictor:
    model: Model
    spec: DataSpec
    data: dict[str, Any]
    """The scenario's `[data]`."""
    tokenizer: Tokenizer | None
    run: StoredRun
    client: Client | None

    @classmethod
    def of(
        cls, path: Path, module: str | None, client: Client | None, consent: Consent
    ) -> "Predictor":
        """`module` is a "file.py:function" in place of the run's own."""
        run = open_run(path, consent)
        weights, spec = run.final_weights(client), run.spec
        if client is None and (kept := run.manifest.get("kept")):
            raise InputError(
                f"The clients of {path} kept {abridge(kept)} to themselves, so the server's model "
                "is not trained there. Choose a client's model with --client."
            )
        if spec.positions or spec.kind == "objective" or not spec.outputs:
            raise InputError(
                f"{path} has no one label or row of numbers for each input. Use its module, from "
                "`fedsim.load_model`."
            )
        scenario = run.model_scenario({} if module is None else {"model": module})
        model = assemble_without_data(
            scenario.model, scenario.loss, spec, scenario.seed, weights
        ).model
        run.mention_cautions(client)
        task = model.task
        if not (
            isinstance(task, Classification | Regression)
            and (task.decision or task.gives_predictions)
        ):
            raise InputError(
                f"The loss of {path} does not say which prediction an output stands for. Use its "
                "module, from `fedsim.load_model`."
            )
        with run.folder.reading():
            return cls(model, spec, run.document["data"], scenario.model.tokenizer(), run, client)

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
