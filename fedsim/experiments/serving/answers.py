"""A model's predictions as cells of a table, in the data's own labels or units."""

from collections.abc import Iterator

from torch import Tensor

from fedsim.data.spec import DataSpec

Answer = dict[str, float | str]


def answers(predictions: Tensor, spec: DataSpec) -> Iterator[Answer]:
    names = [f"prediction_{name}" for name in spec.targets] if spec.targets[1:] else ["prediction"]
    for prediction in predictions.tolist():
        if not spec.classes:
            yield dict(zip(names, prediction, strict=True))
        else:  # a module may have more outputs than the data has classes
            label = spec.classes[prediction] if prediction < len(spec.classes) else ""
            yield {"prediction": _number_or_text(label)}


def _number_or_text(label: str) -> int | str:
    """A class such as -1 is no formula, and needs no apostrophe."""
    return int(label) if label.removeprefix("-").isdecimal() and str(int(label)) == label else label
