"""`data.name = "hf:NAME"`."""

import logging
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from pydantic import PositiveInt

from fedsim.core.errors import InputError
from fedsim.core.options import NamedOptions
from fedsim.data.hub import columns as holds
from fedsim.data.hub.columns import Columns, choose_columns
from fedsim.data.hub.rows import Rows, image_mode
from fedsim.data.hub.splits import SPLITS, Splits, open_splits
from fedsim.data.hub.targets import labelled, read_targets, written
from fedsim.data.inference import raw_data, with_class_names
from fedsim.data.lazy.collation import Collation
from fedsim.data.lazy.reader import Reader
from fedsim.data.lazy.survey import SPLIT_WORDS, mention_padding, survey
from fedsim.data.source import RawData, SurveyedSource, Wanted
from fedsim.data.sources.text import TextSource, TextSplit
from fedsim.data.tokenized import tagged

logger = logging.getLogger(__name__)


class HuggingFaceData(TextSource, SurveyedSource, NamedOptions):
    """One of Hugging Face's `datasets`: images, texts, words, token ids or numbers, and a target.

    Any column can give the clients, with `partition.kind = "column"`.
    """

    path: Path | None = None
    """A local copy, in place of the hub's: Parquet, CSV or JSON Lines, or from `save_to_disk`."""
    subset: str | None = None
    """The configuration's name, where the data set has several."""
    input: str | None = None
    """The inputs' column. Left out: the only other one; or else that of the images, or "text"."""
    target: str | None = None
    """The targets' column. Left out: "labels", "label", "target" or "y", or the only classes. If
    you name it, a language model learns to write it."""
    image_size: PositiveInt | None = None
    """Scale and crop every image to this many pixels a side."""

    defaults: ClassVar[dict[str, dict[str, Any]]] = {}

    def load(self, wanted: Wanted) -> RawData:
        splits = self._open(wanted)
        features = splits["train"].features
        columns = choose_columns(features, self.input, self.target, wanted)
        splits = splits if columns.target is None else labelled(splits, columns.target)
        _require_inputs(splits, columns)
        logger.warning(
            "data: the inputs are %s, and the targets '%s'.",
            " with ".join(map(repr, (columns.input, *columns.companions))),
            columns.target or columns.input,
        )
        feature = features[columns.input]
        self._warn_of_unused_options(columns.input, feature)
        if holds.is_text(feature):
            raw = self._of_texts(splits, columns, wanted)
        elif holds.is_list_of_texts(feature):
            raw = self._of_words(splits, columns, wanted)
        else:
            raw = self._of_tensors(splits, columns, wanted)
        return raw if wanted.column is None else raw.with_clients(_clients(splits, wanted.column))

    def _open(self, wanted: Wanted) -> Splits:
        path = self.path or (Path(self.identifier) if Path(self.identifier).is_absolute() else None)
        texts = [self.input] if wanted.tokenizer or self.tokens else []
        texts += [self.target, "completion"] if wanted.language_task or self.tokens else []
        verbatim = [name for name in (wanted.column, *texts) if name is not None]
        keeps_spaces = self.tokens == "characters"
        return open_splits(self.identifier, path, self.subset, verbatim, keeps_spaces)

    def _of_texts(self, splits: Splits, columns: Columns, wanted: Wanted) -> RawData:
        target, train = columns.target, splits["train"]
        feature = train.features.get(target)
        has_lists = holds.is_list(feature)
        if has_lists and columns.is_answer:
            raise InputError(f"data.target: an answer is one text, and '{target}' holds lists.")
        parts = [
            _text_split(splits.get(split), columns.input, None if has_lists else target)
            for split in SPLITS
        ]
        is_numbered = has_lists or holds.class_names(feature)
        if target is None or wanted.language_task or not is_numbered:
            return self.of_texts(parts, wanted, columns.is_answer)
        targets = read_targets(splits, columns, self.task, wanted)
        parts[0] = replace(parts[0], target=target)
        raw = self.of_labelled(parts, np.asarray(targets.values), targets.classes, wanted)
        return targets.naming(raw)

    def _of_words(self, splits: Splits, columns: Columns, wanted: Wanted) -> RawData:
        if wanted.tokenizer is None or wanted.language_task or columns.target is None:
            raise InputError(
                f"data.input: '{columns.input}' holds lists of words, which are for tagging. That "
                'takes an "hf:" model, with model.task = "classification" if it writes text.'
            )
        targets = read_targets(splits, columns, self.task, wanted)
        words = list(chain(*(rows[columns.input][:] for rows in splits.values())))
        spec, samples = tagged(
            words, targets.values, targets.classes, wanted.tokenizer, self.length
        )
        parts = _by_split(samples, splits)
        return RawData(spec, parts["train"], parts.get("test"), validation=parts.get("validation"))

    def _of_tensors(self, splits: Splits, columns: Columns, wanted: Wanted) -> RawData:
        are_ids = columns.input == holds.TOKEN_IDS
        if columns.target is None and not (are_ids and wanted.language_task == "next-token"):
            raise InputError(
                f"data.input: this language model takes texts, and '{columns.input}' holds none."
            )
        targets = (
            None if columns.target is None else read_targets(splits, columns, self.task, wanted)
        )
        values = {} if targets is None else _by_split(targets.values, splits)
        mode, surveys = image_mode(splits["train"], columns.input, wanted), {}
        padding = {holds.TOKEN_IDS: wanted.tokenizer.padding} if wanted.tokenizer else {}
        collation = Collation(padding=padding)
        for split, rows in splits.items():
            samples = Rows.of(rows, columns, values.get(split), mode, self.image_size)
            surveys[split] = survey(Reader(samples, collation, SPLIT_WORDS[split]), self.in_memory)
            if mode is not None and surveys[split].ragged:
                raise InputError("data.image_size: the images differ in size. Set it, as to 64.")
        mention_padding(surveys["train"], collation)
        if targets is None:
            return raw_data(surveys, self.task)
        raw = raw_data(surveys, "regression" if targets.multi_label else self.task)
        return targets.naming(with_class_names(raw, targets.classes))

    def _warn_of_unused_options(self, column: str, feature: Any) -> None:
        unused = {} if holds.is_image(feature) else {"image_size": "images"}
        if not holds.is_text(feature):
            unused |= dict.fromkeys(("words", "vocabulary", "stop_words", "tokens"), "texts")
            unused |= {} if holds.is_list_of_texts(feature) else {"length": "texts"}
        for option, needed in unused.items():
            if getattr(self, option) != type(self).model_fields[option].default:
                logger.warning("data.%s has no effect: '%s' holds no %s.", option, column, needed)


def _require_inputs(splits: Splits, columns: Columns) -> None:
    for split, rows in splits.items():
        if lacking := sorted({columns.input, *columns.companions} - rows.features.keys()):
            raise InputError(
                f"data.input: the split '{split}' has no column '{lacking[0]}'. Give every split "
                "the columns of 'train'."
            )


def _clients(splits: Splits, column: str) -> dict[str, list[Any]]:
    names = {split: rows[column][:] for split, rows in splits.items() if column in rows.features}
    if lacking := sum(name in (None, "") for name in names["train"]):
        raise InputError(
            f"partition.column: {lacking:,} training rows have no '{column}', and so belong to no "
            "client. Save a copy without them, and name it in data.path."
        )
    return names


def _text_split(rows: Any, column: str, target: str | None) -> TextSplit:
    if rows is None:
        return TextSplit((), ())
    texts = tuple(text or "" for text in rows[column][:])
    labels = ("",) * len(texts) if target is None else written(rows, target)
    return TextSplit(texts, labels, column=column, target=target)


def _by_split(values: Any, splits: Splits) -> dict[str, Any]:
    """`values` are those of all the splits, one after another."""
    parts, start = {}, 0
    for split, rows in splits.items():
        parts[split], start = values[start : start + len(rows)], start + len(rows)
    return parts
