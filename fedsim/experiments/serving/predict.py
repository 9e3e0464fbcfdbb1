"""`fedsim predict`."""

from typing import Any

import torch

from fedsim.core.errors import blame_input
from fedsim.experiments.serving.answers import answers
from fedsim.experiments.serving.new_inputs import NewInputs
from fedsim.experiments.serving.predictor import Predictor


@torch.no_grad()
def predictions(predictor: Predictor, new: NewInputs) -> list[dict[str, Any]]:
    """A row for each input."""
    whole, rows = predictor.whole_model(), []
    for batch in new.batches(predictor.model.evaluation_size):
        with blame_input("The model failed on these inputs", "Give such as it was trained on."):
            found = whole(*batch)
        own = list(answers(found["prediction"], predictor.spec))
        if "probabilities" in found:
            chosen = found["probabilities"].gather(1, found["prediction"][:, None])
            for row, (probability,) in zip(own, chosen.tolist(), strict=True):
                row["probability"] = round(probability, 6)
        rows += own
    return [{**place, **row} for place, row in zip(new.places, rows, strict=True)]
