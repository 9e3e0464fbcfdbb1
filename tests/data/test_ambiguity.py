"""Where values could mean two things, the user is asked, and her answer is obeyed."""

import random
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pytest
import torch

from fedsim import InputError
from fedsim.data.dataset import load_dataset
from fedsim.data.source import Wanted
from fedsim.data.sources.function import DataFunction
from fedsim.data.sources.table import CsvTable
from fedsim.data.sources.text import TextTable

DRAW = random.Random(0)
ROWS = 200
PRICES = [DRAW.randrange(10_000, 30_000) for _ in range(ROWS)]
AGES = [DRAW.randrange(18, 70) for _ in range(ROWS)]
LETTERS = [row % 26 for row in range(ROWS)]
HALF_STARS = [row % 9 / 2 for row in range(ROWS)]
WHOLE_FLOATS = [float(row % 5) for row in range(ROWS)]


def write(**columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    Path("t.csv").write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
    return {"path": "t.csv", "test_fraction": 0}


def from_table(labels, **options):
    return CsvTable(**write(x=[DRAW.random() for _ in labels], label=labels), **options)


def from_texts(labels, **options):
    return TextTable(**write(text=["fine film"] * len(labels), label=labels), **options)


def from_function(labels, **options):
    source = DataFunction.wrapping(lambda: (torch.rand(len(labels), 2), np.array(labels)))
    return source(test_fraction=0, **options)


def labels_of(source, **wanted):
    data = load_dataset(source, Wanted(**wanted))
    targets, classes = data.train.targets.flatten().tolist(), data.spec.classes
    return [classes[label] for label in targets] if classes else targets


@pytest.mark.parametrize(
    ("source", "labels"),
    [
        (from_function, PRICES),
        (from_function, AGES),
        (from_function, WHOLE_FLOATS),
        (from_function, [0, 1] * 20 + [9999]),
        (from_texts, AGES),
        (from_table, LETTERS),
        (from_table, PRICES[:15]),
    ],
)
def test_numbers_that_could_be_classes_or_a_quantity(source, labels):
    with pytest.raises(InputError, match=r'data\.task = "classification" or "regression"'):
        labels_of(source(labels))
    assert labels_of(source(labels, task="regression")) == labels
    assert labels_of(source(labels, task="classification")) == [str(int(n)) for n in labels]


@pytest.mark.parametrize("source", [from_table, from_texts, from_function])
def test_scores_are_a_regression_and_a_few_whole_numbers_are_classes(source):
    assert labels_of(source(HALF_STARS)) == HALF_STARS
    assert labels_of(source([3, 8] * 9)) == ["3", "8"] * 9


@pytest.mark.parametrize("source", [from_table, from_texts])
def test_labels_written_as_whole_floats_are_classes(source):
    assert labels_of(source(WHOLE_FLOATS)) == [str(row % 5) for row in range(ROWS)]


def test_whole_numbers_whose_meaning_is_plain_are_not_asked_about():
    assert labels_of(from_table(PRICES)) == PRICES
    for source in (from_texts, from_function):
        assert labels_of(source(LETTERS)) == list(map(str, LETTERS))
    assert labels_of(from_function(WHOLE_FLOATS), has_own_loss=True) == WHOLE_FLOATS


def test_a_device_takes_the_task_of_its_federation():
    spec = load_dataset(from_function(LETTERS), Wanted()).spec
    assert labels_of(from_function([25.0, 3.0]), spec=spec) == ["25", "3"]
    spec = load_dataset(from_texts(HALF_STARS), Wanted()).spec
    assert labels_of(from_texts([4, 2]), spec=spec) == [4, 2]


@pytest.mark.parametrize("task", [None, "classification"])
def test_one_huge_label_is_refused_before_its_classes_are_listed(task):
    with pytest.raises(InputError, match="the label 2,147,483,648 would make"):
        labels_of(from_function([0, 1, 2**31], task=task))


@pytest.mark.parametrize("source", [from_table, from_texts])
@pytest.mark.parametrize(
    "labels", [["[0]", "[0, 1]"], ["['a', 'b']", "[]"], ["[0 1]", "[1 0]"], ["a", "b", "a|b"]]
)
def test_lists_of_labels_are_classes_only_if_that_is_asked_for(source, labels):
    with pytest.raises(InputError, match="the labels are lists"):
        labels_of(source(labels * 9))
    assert labels_of(source(labels * 9, task="classification")) == labels * 9


@pytest.mark.parametrize("labels", [["(0, 5]", "(5, 10]"], ["Yes, often", "Yes", "No"]])
def test_intervals_and_phrases_are_no_lists(labels):
    assert labels_of(from_table(labels * 9)) == labels * 9


def test_measurements_are_no_classes():
    with pytest.raises(InputError, match="A regression takes plain numbers, and not '18 kg'"):
        labels_of(from_table([f"{age} kg" for age in AGES]))


@pytest.mark.parametrize("source", [from_table, from_texts])
def test_one_dirty_cell_does_not_turn_scores_into_classes(source):
    with pytest.raises(InputError, match="'#DIV/0!'"):
        labels_of(source([*HALF_STARS, "#DIV/0!"]))


def features_of(column, name="value", **options):
    keys = write(**{name: column}, x=[DRAW.random() for _ in column], y=["a", "b"] * (ROWS // 2))
    return load_dataset(CsvTable(**keys, **options), Wanted()).spec.features


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("{}.1 kg".format, "measurements.*'18.1 kg'"),
        ("{}°C".format, "measurements"),
        ("{} kg/m2".format, "measurements"),
        (lambda age: age if age > 46 else "<0.5", "measurements.*'<0.5'"),
        *(
            (lambda age, form=form: format(date(2024, 1, 1) + timedelta(age), form), "dates")
            for form in ("%F", "%d/%m/%Y", "%d.%m.%y", "%b %d, %Y", "%d %B %Y", "%F 09:30")
        ),
    ],
)
def test_measurements_and_dates_are_categories_only_if_that_is_asked_for(written, message):
    column = list(map(written, AGES))
    with pytest.raises(InputError, match=f"column 'value' holds .*{message}"):
        features_of(column)
    assert len(features_of(column, categorical=["value"])) == len(set(column)) + 1


def test_a_few_doses_and_many_places_are_categories():
    assert len(features_of([f"{age % 3} mg" for age in AGES])) == 4
    assert len(features_of([f"ward {age}" for age in AGES])) == len(set(AGES)) + 1


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("number", range(1, ROWS + 1)),
        ("number", sorted(DRAW.sample(range(10**6), ROWS), reverse=True)),
        ("number", DRAW.sample(range(5000, 5000 + ROWS + 20), ROWS)),
        ("PatientID", PRICES),
        ("subject_id", AGES),
    ],
)
def test_an_identifier_is_a_feature_only_if_that_is_asked_for(name, column):
    with pytest.raises(InputError, match=f"'{name}' .*identifier.*data.ignore.*data.numeric"):
        features_of(column, name)
    assert features_of(column, name, ignore=[name]) == ("x",)
    assert features_of(column, name, numeric=[name]) == (name, "x")


@pytest.mark.parametrize("column", [PRICES, sorted(AGES), [row / 7 for row in range(ROWS)]])
def test_quantities_are_no_identifiers(column):
    assert features_of(column, "paid") == ("paid", "x")


def test_any_character_can_be_the_next_one():
    labels = [" ", "?", "-", "e", "E", "0"]
    assert labels_of(from_texts(labels, tokens="characters")) == labels
