import gzip
from pathlib import Path

import pytest
from support import write_reviews

from fedsim import InputError
from fedsim.data.dataset import load_dataset
from fedsim.data.source import Wanted
from fedsim.data.sources.text import Imdb, TextTable
from fedsim.data.vocabulary import words_of

CLEAN = 'text,label\n"Good, good film",pos\nDidn\'t like the café<br />scene,neg\nnot good,neg\n'


def read(source=TextTable, **options):
    data = load_dataset(source(test_fraction=0, length=4, **options), Wanted())
    texts = [[data.spec.vocabulary[token] for token in row if token] for row in data.train.inputs]
    return data.spec, [*zip(map(" ".join, texts), data.train.targets.tolist(), strict=True)]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        gzip.compress(CLEAN.encode(), mtime=0),
        CLEAN.replace("\n", "\r\n").replace("'", "\u2019").encode("cp1252"),
        "Reviews\n\n Label ;Review\npos;Good, GOOD film\nneg;Didn't like the café scene\n"
        "Neg;not good\n;unlabelled\n".encode("utf-16"),
    ],
)
def test_tables_as_people_save_them(content):
    Path("texts.csv").write_bytes(content)
    spec, rows = read(path="texts.csv")
    assert rows == [("good good film", 1), ("didn't like café scene", 0), ("not good", 0)]
    assert spec.vocabulary[:3] == ("", "good", "café")


def test_the_imdb_folder():
    for split, label, text in [
        ("train", "pos", "fine"),
        ("train", "neg", "dull"),
        ("test", "neg", "dull secret"),
    ]:
        Path("aclImdb", split, label).mkdir(parents=True)
        Path("aclImdb", split, label, "0_1.txt").write_text(text)
    spec, rows = read(Imdb)
    assert sorted(rows) == [("dull", 0), ("fine", 1)]
    assert spec.vocabulary == ("", "dull", "fine"), "no word comes from the test texts"


def test_the_saved_vocabulary_can_be_given_to_another_run(run):
    write_reviews(Path("reviews.csv"))
    keys = {"data.name": "text", "data.path": "reviews.csv", "data.length": 8, "rounds": 1}
    first = run(keys | {"data.words": 5})
    again = run(keys | {"data.vocabulary": first.folder / "vocabulary.txt"})
    assert (first.folder / "vocabulary.txt").read_text().count("\n") == 5
    assert again.summary["test_loss"] == first.summary["test_loss"]


@pytest.mark.parametrize(
    ("table", "words", "message"),
    [
        (CLEAN, "good\ngood film\n", "line 2"),
        (CLEAN, "zebra", "no word of the vocabulary"),
        ("text\nfine\ndull\n", "fine", "one of labels"),
        ("text,label\nfine,1\ndull,1\n", "fine", "no classes"),
    ],
)
def test_mistakes_are_named(table, words, message):
    Path("texts.csv").write_text(table)
    Path("words.txt").write_text(words)
    with pytest.raises(InputError, match=message):
        read(path="texts.csv", vocabulary="words.txt")


@pytest.mark.parametrize(
    "words",
    [["किताब", "अच्छी"], ["தமிழ்", "நல்ல"], ["كِتَاب"], ["می\u200cروم"], ["café", "l'été", "x_1"]],
)
def test_words_keep_their_marks(words):
    assert words_of("❤\ufe0f " + ", ".join(words) + "\ufe0f!") == words


def test_a_stored_vocabulary_of_pieces_of_words_goes_on_finding_them():
    Path("texts.csv").write_text("text,label\nपानी,a\nदूध,b\n", encoding="utf-8")
    source = TextTable(path="texts.csv", test_fraction=0, length=2, stop_words="none")
    spec = load_dataset(source, Wanted()).spec
    assert spec.vocabulary == ("", "दूध", "पानी")
    of_format_1 = spec.model_copy(update={"vocabulary": ("", "द", "ध", "न", "प")})
    assert load_dataset(source, Wanted(spec=of_format_1)).train.inputs.tolist() == [[4, 3], [1, 2]]


@pytest.mark.parametrize("line", ['"{}","{}"', "{},{}", '"{}", "{}"', "{}, {}"])
def test_spaces_are_characters_in_a_text_and_as_its_next_one(line):
    pairs = [("to b", "e"), ("o be", " "), (" be ", "o"), ("be o", "r")]
    Path("t.csv").write_text("\n".join(["text, label", *(line.format(*pair) for pair in pairs)]))
    source = TextTable(path="t.csv", tokens="characters", length=4, test_fraction=0)
    data = load_dataset(source, Wanted())
    texts = ["".join(data.spec.vocabulary[token] for token in row) for row in data.train.inputs]
    labels = [data.spec.classes[label] for label in data.train.targets]
    assert list(zip(texts, labels, strict=True)) == pairs
