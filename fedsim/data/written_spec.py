"""A specification that somebody wrote by hand."""

from typing import Any

import numpy as np
from pydantic import PositiveFloat, PositiveInt, TypeAdapter, ValidationError, field_validator

from fedsim.core.errors import InputError
from fedsim.core.options import Options
from fedsim.data.labels import number_labels
from fedsim.data.source import DataSource
from fedsim.data.sources.table import CsvTable
from fedsim.data.sources.text import TextSource
from fedsim.data.spec import DataSpec, Scaling
from fedsim.data.tokenized import for_language_model, tokenized
from fedsim.data.tokenizer import Tokenizer
from fedsim.data.vocabulary import read_vocabulary

_Labels = list[str | int]


class Spread(Options):
    mean: float = 0.0
    std: PositiveFloat = 1.0


class WrittenSpec(Options):
    classes: _Labels = []
    columns: dict[str, Spread | _Labels] = {}
    """A table's columns, the targets among them: a number's spread, or a list of categories."""
    shape: list[PositiveInt] = []
    """An image's channels, height and width, or another sample's shape."""
    mean: list[float] = [0.0]
    std: list[PositiveFloat] = [1.0]
    """One number, or one for each channel, of pixels from 0 to 1."""

    @field_validator("columns", mode="before")
    @classmethod
    def _name_the_column(cls, columns: Any) -> Any:
        for name, column in columns.items() if isinstance(columns, dict) else ():
            try:
                TypeAdapter(Spread | _Labels).validate_python(column)
            except ValidationError as error:
                raise ValueError(
                    f"'{name}' takes a list of categories, or a mean and a std above 0"
                ) from error
        return columns

    def for_source(self, source: DataSource, tokenizer: Tokenizer | None) -> DataSpec:
        if isinstance(source, CsvTable):
            return self._table(source)
        if len(classes := _distinct(self.classes, "classes")) < 2:
            raise InputError("classes: list two or more, as in classes = ['cat', 'dog'].")
        if isinstance(source, TextSource):
            spec = _text(source, classes, tokenizer)
            return source.with_notation(spec, dict(source).get("text"), None, tokenizer)
        shape, is_image = tuple(self.shape), len(self.shape) == 3 and self.shape[0] in (1, 3)
        if not shape or {len(self.mean), len(self.std)} - {1, shape[0]}:
            raise InputError(
                "shape: give a sample's, such as [3, 32, 32], and for mean and std one number or "
                "one for each channel."
            )
        scaling = Scaling(divisor=255 if is_image else 1, mean=(*self.mean,), std=(*self.std,))
        kind: Any = "image" if is_image else "tensor"
        return DataSpec(kind=kind, input_shape=shape, classes=classes, input_scaling=scaling)

    def _table(self, source: CsvTable) -> DataSpec:
        names = [source.target] if isinstance(source.target, str) else source.target or []
        if not names or set(names) - self.columns.keys() or len(self.columns) == len(names):
            raise InputError(
                "columns: list the features and the target there, and name the target in the "
                "scenario's data.target."
            )
        own = {name: column for name, column in self.columns.items() if name not in names}
        numeric = {name: column for name, column in own.items() if isinstance(column, Spread)}
        categories = {
            n: _distinct(c, f"columns.{n}") for n, c in own.items() if isinstance(c, list)
        }
        indicators = [f"{name}={level}" for name, levels in categories.items() for level in levels]
        scaling = _scaling([*numeric.values(), *[Spread()] * len(indicators)])
        targets = [self.columns[name] for name in names]
        spreads = [target for target in targets if isinstance(target, Spread)]
        classes = (
            _distinct(targets[0], f"columns.{names[0]}") if isinstance(targets[0], list) else ()
        )
        if len(spreads) < len(targets) and (len(targets) > 1 or len(classes) < 2):
            raise InputError("columns: give one target with two or more classes, or numeric ones.")
        return DataSpec(
            kind="table",
            input_shape=(len(scaling.mean),),
            classes=classes,
            targets=tuple(names),
            features=(*numeric, *indicators),
            categories=categories,
            fill=scaling.mean,
            input_scaling=scaling,
            target_scaling=_scaling(spreads) if spreads else Scaling(),
        )


def _text(source: TextSource, classes: tuple[str, ...], tokenizer: Tokenizer | None) -> DataSpec:
    if tokenizer is not None:
        given = np.empty(0, np.int64), classes, tokenizer, source.length
        spec, _ = for_language_model([], None, *given) if tokenizer.task else tokenized([], *given)
        return spec
    if source.vocabulary is None:
        raise InputError(
            "Without data there are no words to count. Name a list in data.vocabulary."
        )
    words = read_vocabulary(source.vocabulary)
    return DataSpec(kind="tokens", input_shape=(source.length,), classes=classes, vocabulary=words)


def _scaling(spreads: list[Spread]) -> Scaling:
    return Scaling(mean=tuple(s.mean for s in spreads), std=tuple(s.std for s in spreads))


def _distinct(labels: _Labels, key: str) -> tuple[str, ...]:
    """In the order that data would give them."""
    return number_labels(np.arange(len(labels)), list(map(str, labels)), key)[1]
