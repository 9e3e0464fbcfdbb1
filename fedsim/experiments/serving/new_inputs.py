"""Reading rows, images or texts that have no labels, by applying a run's specification.

An export holds this module and those that it imports, so none of them may import the engine.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fedsim.core.errors import InputError, abridge
from fedsim.core.storage.text_files import is_unicode, read_text
from fedsim.data import columns
from fedsim.data.arrays.leaf_files import SUFFIXES as LEAF
from fedsim.data.arrays.new_samples import inputs_in_leaf, inputs_in_npz
from fedsim.data.image_files import BYTE, Images, files_under, is_image_file
from fedsim.data.spec import DataSpec
from fedsim.data.tables.folders import tables_in
from fedsim.data.tables.notation import DecimalMark
from fedsim.data.tables.numbers import Numbers
from fedsim.data.tables.reading import Table, read_table
from fedsim.data.tokenizer import Tokenizer
from fedsim.data.vocabulary import encode, tokens_of
from fedsim.experiments.serving.new_arrays import load_arrays, matched_arrays, wanted_arrays

logger = logging.getLogger(__name__)

Place = dict[str, int | str]
"""An input's file, its line or row, or both."""
Batch = tuple[Tensor, ...]
"""A tensor for each of `DataSpec.input_forms`, in the data's own units."""


@dataclass(frozen=True)
class NewInputs:
    places: list[Place]
    load: Callable[[slice], Batch]

    def batches(self, size: int) -> Iterator[Batch]:
        return (self.load(slice(start, start + size)) for start in range(0, len(self.places), size))


@dataclass(frozen=True)
class InputReader:
    """The optional fields are for files that were saved otherwise than the training files."""

    spec: DataSpec
    tokenizer: Tokenizer | None = None
    encoding: str | None = None
    decimal: DecimalMark | None = None
    sheet: str | None = None
    column: str | None = None

    def read(self, path: Path) -> NewInputs:
        spec = self.spec
        if not path.exists():
            raise InputError(f"There is no {path}. Name a file, or a folder of them.")
        takes_texts = bool(spec.vocabulary or spec.text_length)
        if path.name.lower().endswith(LEAF):
            values, places = inputs_in_leaf(path)
            if takes_texts and values.dtype == object:
                return self._texts(path, values.tolist(), places)
            return self._arrays(path, {"": values}, places)
        if path.suffix.lower() == ".npz" and spec.array_layout is not None:
            values, places = inputs_in_npz(path, spec.array_layout)
            return self._arrays(path, {"": values}, places)
        if path.suffix.lower() in (".npy", ".npz"):
            return self._arrays(path, load_arrays(path))
        if takes_texts:
            return self._texts(path, *self._read_texts(path))
        if spec.kind == "image":
            return self._images(path)
        if spec.kind == "table" or (spec.kind == "tensor" and len(spec.input_shape) == 1):
            return self._rows(path)
        raise InputError(f"Give this run's inputs as {wanted_arrays(spec)}.")

    def _tables(self, path: Path, names: Sequence[str]) -> tuple[list[Table], list[Place]]:
        files = tables_in(path) if path.is_dir() else [path]
        if not files:
            raise InputError(f"{path} holds no CSV, Parquet or xlsx file. Name the table itself.")
        tables = [
            read_table(
                file,
                self._encoding_of(file),
                "--encoding",
                keeps_spaces=self.spec.tokens == "characters",
                sheet=self.sheet or self.spec.sheet,
                sheet_key="--sheet",
                names=names,
            )
            for file in files
        ]
        if not path.is_dir():
            return tables, [{tables[0].unit: line} for line in tables[0].lines.tolist()]
        places = (
            (table.path.relative_to(path).as_posix(), line)
            for table in tables
            for line in table.lines.tolist()
        )
        return tables, [{"file": file, "line": line} for file, line in places]

    def _encoding_of(self, file: Path) -> str | None:
        """The training files' encoding is not that of a file which shows that it is Unicode."""
        if self.encoding or self.spec.encoding is None:
            return self.encoding
        return None if is_unicode(file) else self.spec.encoding

    def _rows(self, path: Path) -> NewInputs:
        spec = self.spec
        tables, places = self._tables(path, spec.feature_columns)
        rows = torch.from_numpy(np.concatenate([self._features(table) for table in tables]))
        return NewInputs(places, lambda part: (spec.expand(rows[part]),))

    def _features(self, table: Table) -> NDArray[np.float64]:
        spec = self.spec
        numbers = Numbers(table, self.decimal, 'Give --decimal "." or ",".', spec.decimal_marks)
        if spec.features:
            names = [table.find(name) for name in spec.numeric_columns]
        else:
            table.require_header()
            if len(names := list(table.columns)) != spec.input_shape[0]:
                raise InputError(
                    f"{table.path} has {len(names):,} columns, and the run takes "
                    f"{spec.input_shape[0]:,} numbers. Give those, in their order, and no others."
                )
        rows = numbers.matrix(names, appended=columns.known_codes(table, spec))
        if lines := table.lines[np.isnan(rows).any(axis=1)].tolist():
            place = f"{table.path}, {table.unit} {abridge(lines)}"
            if not spec.fill:
                raise InputError(f"{place}: a cell is empty. Fill it in.")
            logger.warning("%s: empty cells take the training mean.", place)
        return rows

    def _arrays(
        self, path: Path, stored: dict[str, NDArray[Any]], places: list[Place] | None = None
    ) -> NewInputs:
        arrays, forms = matched_arrays(stored, self.spec, path), self.spec.input_forms

        def load(part: slice) -> Batch:
            pairs = zip(arrays, forms, strict=True)
            return tuple(
                torch.from_numpy(values[part].astype(form.dtype)) for values, form in pairs
            )

        return NewInputs(places or [{"row": row} for row in range(len(arrays[0]))], load)

    def _images(self, path: Path) -> NewInputs:
        spec, found = self.spec, files_under(path) if path.is_dir() else [path]
        if not (files := [file for file in found if is_image_file(file)]):
            raise InputError(f"{path} holds no images. Name an image, or a folder of them.")
        if strays := [file.name for file in found if not is_image_file(file)]:
            logger.warning("%s: skipping %s, which are not images.", path, abridge(strays))
        if spec.pixel_range != (0, 1) and not spec.deep_images:
            raise InputError(
                "This run's images came in units of their own. Give the new ones in those, as "
                f"{wanted_arrays(spec)}."
            )
        channels, height, width = spec.input_shape
        images = Images.of(files, path).to_match(channels, (width, height), spec.deep_images)
        white = 1.0 if spec.deep_images else spec.input_scaling.divisor / BYTE

        def load(part: slice) -> Batch:
            pixels = np.stack([images.pixels(index) for index in range(len(files))[part]])
            return (torch.from_numpy(pixels).double() * white,)

        root = path if path.is_dir() else path.parent
        return NewInputs([{"file": file.relative_to(root).as_posix()} for file in files], load)

    def _texts(self, path: Path, texts: list[str], places: list[Place]) -> NewInputs:
        spec = self.spec
        if not texts:
            raise InputError(f"{path} holds no texts. Give a table, or a .txt with a text a line.")
        if spec.text_length:
            return NewInputs(places, lambda part: self._tokenised(texts[part]))
        tokens = encode([tokens_of(text, spec) for text in texts], spec)
        if empty := [places[row] for row in (~tokens.any(dim=1)).nonzero()[:, 0].tolist()]:
            named = (" ".join(f"{key} {value}" for key, value in own.items()) for own in empty)
            logger.warning("%s: the model knows no word of %s.", path, abridge(named))
        return NewInputs(places, lambda part: (tokens[part],))

    def _read_texts(self, path: Path) -> tuple[list[str], list[Place]]:
        def text_of(file: Path) -> str:
            return read_text(file, None, self._encoding_of(file), "--encoding")

        if path.is_dir() and not tables_in(path):
            files = [file for file in files_under(path) if file.suffix.lower() == ".txt"]
            names = (file.relative_to(path).as_posix() for file in files)
            return list(map(text_of, files)), [{"file": name} for name in names]
        if path.suffix.lower() == ".txt" and self.column is None:
            lines = {n: line for n, line in enumerate(text_of(path).split("\n"), 1) if line.strip()}
            return list(lines.values()), [{"line": number} for number in lines]
        column = self.column or self.spec.text_column or "text"
        tables, places = self._tables(path, [column])
        if lacking := next((table for table in tables if not table.match(column)), None):
            raise InputError(
                f"{lacking.path} has no column '{column}', only {abridge(lacking.columns)}. Name "
                "the column of the texts with --column."
            )
        return [text for table in tables for text in table.columns[table.find(column)]], places

    def _tokenised(self, texts: list[str]) -> Batch:
        tokenizer, length = self.tokenizer, self.spec.text_length
        assert tokenizer is not None
        assert length is not None
        ids = [tokenizer.labelled(text, 0, length)[0] for text in texts]
        inputs = {
            "input_ids": pad_sequence(ids, batch_first=True, padding_value=tokenizer.padding),
            "attention_mask": pad_sequence(list(map(torch.ones_like, ids)), batch_first=True),
        }
        return tuple(inputs[str(form.name)] for form in self.spec.input_forms)
