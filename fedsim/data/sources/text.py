"""Labelled texts: any table of them, and the IMDb reviews."""

import logging
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import PositiveInt

from fedsim.core.errors import InputError
from fedsim.core.notices import collected_notices
from fedsim.core.randomness import Integers, generator
from fedsim.core.storage.text_files import fold, read_text
from fedsim.data.labels import Groups, number_classes
from fedsim.data.samples import Samples, SampleStore
from fedsim.data.source import DataSource, RawData, Wanted
from fedsim.data.sources.table_files import Tables, TableSource
from fedsim.data.spec import DataSpec, TaskName
from fedsim.data.tables.folders import tables_in
from fedsim.data.tables.notation import is_number
from fedsim.data.tables.reading import Table
from fedsim.data.targets import FEW_VALUES, require_learnable, scores_in
from fedsim.data.tokenized import for_language_model, tokenized
from fedsim.data.tokenizer import Tokenizer
from fedsim.data.vocabulary import Texts, read_vocabulary, words_of

logger = logging.getLogger(__name__)

_SENTIMENTS = {"0": "negative", "neg": "negative", "1": "positive", "pos": "positive"}
# Stop lists hold these, and they carry a review's verdict.
_NEGATIONS = {"no", "nor", "not", "never", "nothing", "none", "cannot", "without"}


@dataclass(frozen=True)
class TextSplit:
    texts: tuple[str, ...]
    labels: tuple[str, ...]
    groups: Groups | None = None
    column: str | None = None
    target: str | None = None
    """The names of the texts' and the labels' columns, if they came from a table."""
    held_owners: dict[str, Integers] = field(default_factory=dict)
    """Of the training split, beside its `groups`; see `RawData`."""


class TextSource(DataSource):
    length: PositiveInt = 128
    """Tokens a text: a longer one is cut, and a shorter one padded."""
    words: PositiveInt = 20_000
    """The size of the vocabulary, which is built from the training texts of all clients, or under
    `[privacy]` from the server's own."""
    vocabulary: Path | None = None
    """A file with a word a line, to use in place of that."""
    stop_words: Literal["english", "none"] = "english"
    """Words to keep out of a built vocabulary: scikit-learn's English list, less its negations."""

    tokens: Literal["words", "characters"] | None = None
    """What a token is. Left out: a word, or for an "hf:" model what its own tokeniser makes."""
    task: TaskName | None = None
    """Left out: regression if the labels are numbers with fractions, and asked for where they leave
    it open."""

    defaults: ClassVar[dict[str, dict[str, Any]]] = {
        "model": {"name": "transformer"},
        "client": {"batch_size": 32},
    }

    def unused_options(self) -> dict[str, str]:
        if self.tokens == "characters":
            return dict.fromkeys(("vocabulary", "stop_words"), "the tokens are characters")
        reason = "the vocabulary is not built, but read from data.vocabulary"
        return dict.fromkeys(("words", "stop_words"), reason) if self.vocabulary else {}

    def of_texts(
        self, splits: list[TextSplit], wanted: Wanted, are_answers: bool = False
    ) -> RawData:
        """From the training texts and, if there are any, the test and the validation texts."""
        written = [label for split in splits for label in split.labels]
        if wanted.language_task is None:
            return self.of_labelled(splits, *self._labels(written, wanted), wanted)
        if self.task is not None and wanted.spec is None:
            raise InputError(
                f"data.task: a language model does no {self.task}. To give it a head for the "
                'labels, set model.task = "classification".'
            )
        labels, classes = _classes_for_the_partition(written, are_answers, wanted)
        return self.of_labelled(splits, labels, classes, wanted, written if are_answers else None)

    def of_labelled(
        self,
        splits: list[TextSplit],
        labels: NDArray[Any],
        classes: tuple[str, ...],
        wanted: Wanted,
        answers: list[str] | None = None,
    ) -> RawData:
        """With a class's number or a row of numbers for each text, in place of what is written."""
        texts, words = [text for split in splits for text in split.texts], None
        samples: SampleStore
        if wanted.tokenizer is None:
            spec, words = self._as_words(texts, classes, wanted)
            samples = Samples(torch.arange(len(texts)), torch.from_numpy(labels))
        else:
            for option in ("words", "vocabulary", "stop_words", "tokens"):
                if getattr(self, option) != type(self).model_fields[option].default:
                    logger.warning(
                        "data.%s has no effect: the model has its own tokeniser.", option
                    )
            given = labels, classes, wanted.tokenizer, self.length
            if wanted.language_task is None:
                spec, samples = tokenized(texts, *given)
            else:
                spec, samples = for_language_model(texts, answers, *given)
        spec = self.with_notation(spec, splits[0].column, splits[0].target, wanted.tokenizer)
        ends = list(accumulate(len(split.texts) for split in splits))
        train, *held = (samples[start:end] for start, end in pairwise([0, *ends]))
        test, validation = (
            part if len(part) else None for part in [*held, train[:0], train[:0]][:2]
        )
        raw = RawData(spec, train, test, splits[0].groups, texts=words, validation=validation)
        return replace(raw, held_owners=splits[0].held_owners)

    def with_notation(
        self, spec: DataSpec, column: str | None, target: str | None, tokenizer: Tokenizer | None
    ) -> DataSpec:
        """With all that it takes to read further texts as these were read."""
        update: dict[str, Any] = {"text_column": column}
        if tokenizer is not None:
            update["text_length"] = self.length
        elif self.tokens is not None:
            update["tokens"] = self.tokens
        if not spec.positions and (target or not spec.classes):
            update["targets"] = (target or "label",)
        return spec.model_copy(update=update)

    def _labels(self, written: list[str], wanted: Wanted) -> tuple[NDArray[Any], tuple[str, ...]]:
        """Each text's class and the classes; or for a regression a row with its score, and none."""
        if (scores := scores_in(written, self.task)) is not None:
            return scores[:, None], ()
        if self.tokens == "characters":  # a label may be the next one, so case and blanks count
            classes = tuple(sorted(set(written)))
            labels = np.fromiter(map({c: n for n, c in enumerate(classes)}.get, written), np.int64)
        else:
            labels, classes = number_classes(written, "data.target")
        if wanted.spec is None:
            require_learnable(classes, len(labels), wanted.least_classes, "the labels' column")
        return labels, classes

    def _as_words(
        self, texts: list[str], classes: tuple[str, ...], wanted: Wanted
    ) -> tuple[DataSpec, Texts]:
        spec = DataSpec(kind="tokens", input_shape=(self.length,), classes=classes)
        if self.tokens == "characters":
            return spec, Texts(texts, self.words, frozenset())
        vocabulary = read_vocabulary(self.vocabulary) if self.vocabulary else ()
        words = [words_of(text) for text in texts]
        stop_words = frozenset() if vocabulary or wanted.spec else self._stop_words()
        return spec.model_copy(update={"vocabulary": vocabulary}), Texts(
            words, self.words, stop_words
        )

    def _stop_words(self) -> frozenset[str]:
        if self.stop_words == "none":
            return frozenset()
        from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

        return frozenset(ENGLISH_STOP_WORDS - _NEGATIONS)


class TextTable(TextSource, TableSource):
    """A table of texts and their labels."""

    text: str | None = None
    """The column of the texts. Left out: "text", or else the column with the longest cells."""
    target: str | None = None
    """The column of the labels. Left out: "label", or else the last of the others. If you name it,
    a language model learns to write it."""

    def load(self, wanted: Wanted) -> RawData:
        raw = self.of_texts(
            self._splits(wanted), wanted, wanted.has_answers(self.target is not None)
        )
        files = {"encoding": self.encoding, "sheet": self.sheet}
        return replace(raw, spec=raw.spec.model_copy(update=files))

    def _splits(self, wanted: Wanted) -> list[TextSplit]:
        are_characters = self.tokens == "characters"
        tables, source = self.read(wanted, keeps_spaces=are_characters), self
        if (spec := wanted.spec) is not None:
            fitted = {"text": spec.text_column, "target": next(iter(spec.targets), None)}
            source = self.model_copy(update={key: name for key, name in fitted.items() if name})
        text, target = source._columns(tables.train[0], tables.client_column, wanted)
        tables.drop_rows_without([target] if target else [], are_characters)
        table = tables.joined([text, target] if target else [text])
        texts, rows = tuple(table.columns[text]), tables.training_rows
        labels = ("",) * len(texts) if target is None else self._written(tables, table, target)
        groups = tables.clients()
        train = TextSplit(
            texts[:rows], labels[:rows], groups, text, target, tables.held_owners(groups)
        )
        return [train, TextSplit(texts[rows:], labels[rows:])]

    def _written(self, tables: Tables, table: Table, target: str) -> tuple[str, ...]:
        """The labels. Numbers are written plainly, unless they are known to be classes' names."""
        cells, spec = table.columns[target], tables.wanted.spec
        if tables.wanted.language_task is not None:
            return tuple(cells)
        spellings = cells.distinct()[1]
        are_names = (
            self.task == "classification" if spec is None else {*spec.classes} >= {*spellings}
        )
        are_plain = all(map(str.isdecimal, spellings))
        if self.task != "regression" and (
            are_names or are_plain or not all(map(is_number, spellings))
        ):
            return tuple(cells)
        values = tables.numbers([target], 'Correct it, or set data.task = "classification".')
        return tuple(repr(value).removesuffix(".0") for value in values[:, 0].tolist())

    def _columns(self, table: Table, client: str | None, wanted: Wanted) -> tuple[str, str | None]:
        needs_no_labels = wanted.language_task not in (None, "answer")
        text = table.find(self.text, "data.text") if self.text else None
        target = table.find(self.target, "data.target") if self.target else None
        free = {fold(name): name for name in table.columns if name not in (client, text, target)}
        if len(free) < (text is None) + (target is None and not needs_no_labels):
            raise InputError(
                f"{table.path} needs a column of texts and one of labels. Separate them with "
                "commas, semicolons or tabs, and put quotes around the texts."
                + wanted.advice_without_labels
            )
        if not (text or target or client or free.keys() & {"text", "label"}):
            table.require_header()
        longest = max(free, key=lambda name: table.columns[free[name]].characters(), default="")
        text = text or free.pop("text" if "text" in free else longest)
        last = None if needs_no_labels else list(free.values() or [None])[-1]
        return text, target or free.get("label") or last


class Imdb(TextTable):
    """Film reviews and their sentiment (Maas et al. 2011).

    Unpack https://ai.stanford.edu/~amaas/data/sentiment/aclImdb_v1.tar.gz, and name its folder.
    """

    path: Path = Path("aclImdb")
    """The aclImdb folder, or a folder with train.csv and test.csv (text,label), gzipped or not."""

    def _splits(self, wanted: Wanted) -> list[TextSplit]:
        return [
            replace(split, labels=tuple(_SENTIMENTS.get(fold(name), name) for name in split.labels))
            for split in self._as_stored(wanted)
        ]

    def _as_stored(self, wanted: Wanted) -> list[TextSplit]:
        for root in (self.path, self.path / "aclImdb"):
            if (root / "train" / "pos").is_dir():
                for option in (name for name in ("text", "target") if getattr(self, name)):
                    logger.warning("data.%s has no effect: the reviews are no table.", option)
                folders = [root / split for split in ("train", "test")]
                return [_reviews(folder, self.encoding) for folder in folders if folder.is_dir()]
        if not self.path.is_file() and not tables_in(self.path):
            raise InputError(
                f"data.path: {self.path} holds neither train/pos and train/neg, nor train.csv. "
                "Unpack https://ai.stanford.edu/~amaas/data/sentiment/aclImdb_v1.tar.gz, and set "
                "data.path to its folder."
            )
        return super()._splits(wanted)


def _classes_for_the_partition(
    written: list[str], are_answers: bool, wanted: Wanted
) -> tuple[NDArray[Any], tuple[str, ...]]:
    """A language model's labels, if they recur. Answers are clients' texts, so get no names."""
    most = FEW_VALUES if are_answers else max(FEW_VALUES, len(written) / 2)
    recur = wanted.least_classes <= len(set(written)) <= most
    if not (recur if wanted.spec is None else wanted.spec.classes):
        return np.zeros(len(written), np.int64), ()
    labels, classes = number_classes(written, "data.target")
    return labels, tuple(map(str, range(len(classes)))) if are_answers else classes


def _reviews(folder: Path, encoding: str | None) -> TextSplit:
    """Read the reviews in a fixed shuffled order, so that `train_size` takes both classes."""
    files = [file for label in ("neg", "pos") for file in sorted(folder.glob(f"{label}/[!.]*.txt"))]
    files = [files[place] for place in generator(0, "imdb").permutation(len(files))]
    with collected_notices() as notices:
        texts = tuple(read_text(file, None, encoding, "data.encoding") for file in files)
    if notices:
        more = f" Of the files in {folder}, {len(notices):,} are not UTF-8."
        logger.warning("%s", notices[0] + more * (len(notices) > 1))
    return TextSplit(texts, tuple(file.parent.name for file in files))
