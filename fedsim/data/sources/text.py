"""Labelled texts: any CSV table of them, and the IMDb reviews."""

import logging
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import PositiveInt

from fedsim.core.errors import InputError, abridge
from fedsim.core.notices import collected_notices
from fedsim.core.randomness import Integers, generator
from fedsim.core.storage.text_files import fold, read_text
from fedsim.data.columns import client_numbers, drop_rows_without
from fedsim.data.labels import Groups, number_classes
from fedsim.data.samples import Samples, SampleStore
from fedsim.data.source import DataSource, Encoding, RawData, Wanted
from fedsim.data.spec import DataSpec
from fedsim.data.tables.reading import Table, read_table
from fedsim.data.tokenized import tokenized
from fedsim.data.vocabulary import Texts, read_vocabulary, words_of

logger = logging.getLogger(__name__)

_MAX_CLASSES_IN_A_SMALL_TABLE = 20
_SENTIMENTS = {"0": "negative", "neg": "negative", "1": "positive", "pos": "positive"}
# Stop lists hold these, and they carry a review's verdict.
_NEGATIONS = {"no", "nor", "not", "never", "nothing", "none", "cannot", "without"}


@dataclass(frozen=True)
class TextSplit:
    texts: tuple[str, ...]
    labels: tuple[str, ...]
    groups: Groups | None = None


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

    defaults: ClassVar[dict[str, dict[str, Any]]] = {
        "model": {"name": "transformer"},
        "client": {"batch_size": 32},
    }

    def unused_options(self) -> dict[str, str]:
        if self.tokens == "characters":
            return dict.fromkeys(("vocabulary", "stop_words"), "the tokens are characters")
        reason = "the vocabulary is not built, but read from data.vocabulary"
        return dict.fromkeys(("words", "stop_words"), reason) if self.vocabulary else {}

    def of_texts(self, splits: list[TextSplit], wanted: Wanted) -> RawData:
        """From the training texts and, if there are any, the test and the validation texts."""
        texts = [text for split in splits for text in split.texts]
        labels, classes = self._labels(splits, wanted)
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
            spec, samples = tokenized(texts, labels, classes, wanted.tokenizer, self.length)
            words = None
        ends = list(accumulate(len(split.texts) for split in splits))
        train, *held = (samples[start:end] for start, end in pairwise([0, *ends]))
        test, validation = (
            part if len(part) else None for part in [*held, train[:0], train[:0]][:2]
        )
        return RawData(spec, train, test, splits[0].groups, texts=words, validation=validation)

    def _labels(self, splits: list[TextSplit], wanted: Wanted) -> tuple[Integers, tuple[str, ...]]:
        written = [label for split in splits for label in split.labels]
        if self.tokens == "characters":  # a label may be the next one, so case and blanks count
            classes = tuple(sorted(set(written)))
            labels = np.fromiter(map({c: n for n, c in enumerate(classes)}.get, written), np.int64)
        else:
            labels, classes = number_classes(written, "data.target")
        most = max(_MAX_CLASSES_IN_A_SMALL_TABLE, len(labels) / 2)
        if wanted.spec is not None or wanted.least_classes <= len(classes) <= most:
            return labels, classes
        if wanted.predicts_next:
            return 0 * labels, ()
        raise InputError(
            f"data.target: the labels have {len(classes):,} different values in "
            f"{len(labels):,} rows ({abridge((c[:30] for c in classes), 3)}), which are no "
            "classes to learn. Name the column of the labels."
        )

    def _as_words(
        self, texts: list[str], classes: tuple[str, ...], wanted: Wanted
    ) -> tuple[DataSpec, Texts]:
        spec = DataSpec(kind="tokens", input_shape=(self.length,), classes=classes)
        if self.tokens == "characters":
            return spec, Texts(texts, self.words, frozenset(), are_characters=True)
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


class TextTable(TextSource):
    """A CSV file of texts and labels, or a folder with train.csv and test.csv, gzipped or not."""

    path: Path
    """The file or the folder."""
    text: str | None = None
    """The column of the texts. Left out: "text", or else the column with the longest cells."""
    target: str | None = None
    """The column of the labels. Left out: "label", or else the last of the others."""
    encoding: Encoding | None = None
    """The texts' encoding, such as "cp1251". Left out: UTF-8, UTF-16 or Windows-1252, detected."""

    def load(self, wanted: Wanted) -> RawData:
        return self.of_texts(self._splits(wanted), wanted)

    def _splits(self, wanted: Wanted) -> list[TextSplit]:
        files = _tables_in(self.path) if self.path.is_dir() else [self.path]
        if not files:
            raise InputError(f"data.path: {self.path} holds no train.csv. Name the file itself.")
        if self.path.is_dir():
            _warn_of_other_tables(self.path, files)
        keeps_spaces = self.tokens == "characters"
        table, *tests = (read_table(f, self.encoding, "data.encoding", keeps_spaces) for f in files)
        client = None if wanted.column is None else table.find(wanted.column, "partition.column")
        text, target = self._columns(table, client, wanted.predicts_next)
        train = _split_of(table, text, target, client)
        return [train, *(_split_of(test, text, target, None) for test in tests)]

    def _columns(
        self, table: Table, client: str | None, needs_no_labels: bool
    ) -> tuple[str, str | None]:
        text = table.find(self.text, "data.text") if self.text else None
        target = table.find(self.target, "data.target") if self.target else None
        free = {fold(name): name for name in table.columns if name not in (client, text, target)}
        if len(free) < (text is None) + (target is None and not needs_no_labels):
            raise InputError(
                f"{table.path} needs a column of texts and one of labels. Separate them with "
                "commas, semicolons or tabs, and put quotes around the texts."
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
        if not self.path.is_file() and not _tables_in(self.path):
            raise InputError(
                f"data.path: {self.path} holds neither train/pos and train/neg, nor train.csv. "
                "Unpack https://ai.stanford.edu/~amaas/data/sentiment/aclImdb_v1.tar.gz, and set "
                "data.path to its folder."
            )
        return super()._splits(wanted)


def _tables_in(folder: Path) -> list[Path]:
    files = {path.name.casefold(): path for path in folder.glob("*")}
    train, test = (files.get(f"{s}.csv") or files.get(f"{s}.csv.gz") for s in ("train", "test"))
    return [] if train is None else [train] if test is None else [train, test]


def _warn_of_other_tables(folder: Path, used: list[Path]) -> None:
    others = [path for path in sorted(folder.glob("[!.]*")) if path not in used]
    if names := [path.name for path in others if ".csv" in path.name.casefold()]:
        logger.warning("%s: not using %s.", folder, abridge(names))


def _split_of(table: Table, text: str, target: str | None, client: str | None) -> TextSplit:
    text = table.find(text, "data.text")
    if target is not None:
        labels = table.columns[target := table.find(target, "data.target")]
        if labels.matching(r"(?s)..").any():  # they are names, and not each the next character
            table.columns[target] = labels.stripped(labels.array)
        drop_rows_without(table, target)
    groups = None if client is None else client_numbers(table, client)
    texts = tuple(table.columns[text])
    return TextSplit(texts, tuple(table.columns[target]) if target else ("",) * len(texts), groups)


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
