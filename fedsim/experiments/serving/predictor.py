"""A run's final model, if it gives one label or row of numbers for each input."""

from dataclasses import dataclass
from pathlib import Path

from fedsim.core.errors import InputError, abridge
from fedsim.data.spec import DataSpec
from fedsim.data.tokenizer import Tokenizer
from fedsim.experiments.runs.stored_run import Client, StoredRun, open_run
from fedsim.experiments.runs.trust import Consent
from fedsim.experiments.serving.whole_model import WholeModel
from fedsim.models.assembly import assemble_without_data
from fedsim.training.model import Model
from fedsim.training.tasks import Classification, Regression


@dataclass(frozen=True)
class Predictor:
    model: Model
    spec: DataSpec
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
        tokenizer = scenario.model.tokenizer() if spec.text_length else None
        return cls(model, spec, tokenizer, run, client)

    def whole_model(self) -> WholeModel:
        self.model.set_mode(False, self.model.evaluation_size)
        self.model.with_loss.follow_settings()
        return WholeModel(self.model, self.spec)
