import csv
import gzip
import re
from pathlib import Path

import pytest
import torch
from fedsim.strategies.edge_lists import read_edge_list
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsim import InputError
from fedsim.data.dataset import load_dataset
from fedsim.data.source import Wanted
from fedsim.data.sources.table import CsvTable
from fedsim.data.tables.notation import parse
from fedsim.data.tables.numbers import Numbers
from fedsim.data.tables.reading import read_table
from fedsim.experiments.scenario.draft import Draft

CLEAN = """\
site,body mass,colour,label
north,1.5,red,yes
süd,-2.25,blue,no
north,1200.5,red,no
east,4,green,yes
"""
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def load(content, column="site", **options):
    Path("t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    source = CsvTable(**{"path": "t.csv", "target": "label", "test_fraction": 0} | options)
    return load_dataset(source, Wanted(column=column))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        EUROPEAN,
        EUROPEAN.replace("1200,5", "1.200,5"),
        CLEAN.replace("1200.5", '"1,200.5"'),
        CLEAN.replace("1200.5", "$1 200.5").replace("-", "\u2212").replace("1.5", "150%"),
        CLEAN.replace("-2.25", "(2.25)").replace("4", "\uff14").replace("red,no", "red.,no"),
        CLEAN.replace("-2.25", "2.25-").replace("1200", "1\u202f200"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode("cp1252"),
        CLEAN.encode("utf-16"),
        gzip.compress(CLEAN.encode()),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-32"),
        CLEAN + "\x1a",
        CLEAN + "Total,1203.75,,\n",
        CLEAN.replace(",red,", ', "red",').replace("yes\n", "yes,,\n", 1).rstrip(),
        CLEAN.replace("east", "# checked twice, by phone\neast"),
        "sep=;\n" + EUROPEAN,
        "# made by the logger, version 2\n" * 250 + CLEAN,
        "\n".join(f"{n},{line}" if n else line for n, line in enumerate(CLEAN.splitlines())),
        "Study 7, final\nExported today,,,\n\n" + CLEAN.replace("\n", "\n\n") + ",,,\n# end\n",
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("site,body mass,colour,label", " Site,Body_Mass,COLOUR,Label "),
        CLEAN.replace("north,1200.5,red,no", "North ,1200.5,RED,No"),
        CLEAN.replace("east", "site,body mass,colour,label\neast"),
        "\n".join(f"{n - 1 if n else ''},{line}" for n, line in enumerate(CLEAN.splitlines())),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(content):
    data = load(content)
    assert data.spec.expand(data.train.inputs).tolist() == [
        [1.5, 0, 0, 1],
        [-2.25, 1, 0, 0],
        [1200.5, 0, 0, 1],
        [4, 0, 1, 0],
    ]
    assert data.train.targets.tolist() == [1, 0, 0, 1]
    assert data.groups.tolist() == [1, 2, 1, 0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("-2.25", "2.2.5"), "line 3, column 'body mass': '2.2.5' is not a finite"),
        (CLEAN.replace("-2.25", "inf"), "line 3, column 'body mass'"),
        (CLEAN.replace("-2.25", "2,25"), "line 3: 5 cells, but the header has 4"),
        (CLEAN.replace("-2.25,", ""), "line 3: 3 cells"),
        (CLEAN.replace("blue", '"blue'), "line 3: a quote opens here"),
        (CLEAN.replace("green,yes", 'green,"yes'), "line 5: a quote opens here and is not closed"),
        (CLEAN.replace("red", '"red'), "line 2: a quote opens here, and the next is inside a cell"),
        (CLEAN.replace("red", '"'), "line 2: a quote opens here and closes on line 4"),
        (CLEAN.replace("red,y", '"a\n\nb",y').replace("4", "x"), "line 7, column 'body mass'"),
        (CLEAN.replace("süd", ""), "line 3, column 'site': the row belongs to no client"),
        (CLEAN.replace("label", "labels"), "no column 'label'. Did you mean 'labels'?"),
        (CLEAN.replace("colour", "body mass"), "two columns called 'body mass'"),
        (CLEAN.replace("yes", "no"), "1 different values"),
        ("site;x;label\na;1.234;0\nb;2;1\n", "'1.234' could be 1.234 or 1234. Set data.decimal"),
        ("site,x,label\n", "no rows of data"),
        ("", "no rows of data"),
        (b"PK\x03\x04\0\0\x81", "not a text file"),
    ],
)
def test_what_cannot_be_read_for_sure_is_refused_with_its_place(content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(content)


def test_an_open_decimal_mark_can_be_given():
    content = "site;x;label\na;1.234;0\nb;2;1\n"
    assert [load(content, decimal=m).train.inputs[0, 0] for m in ".,"] == [1.234, 1234]


def test_empty_cells_take_the_mean_and_rows_without_a_target_are_left_out(caplog):
    content = "x,label\n1,0.5\nNA,1.5\n5,2.5\n100,\n"
    data = load(content, column=None, standardize=False)
    inputs, targets = data.spec.prepare(data.train, torch.float64).tensors
    assert (inputs.tolist(), targets.tolist()) == ([[1], [3], [5]], [[0.5], [1.5], [2.5]])
    assert "(line 5)" in caplog.text
    assert "empty cells in x" in caplog.text


def test_an_identifier_column_is_refused_until_it_is_ignored():
    content = "id,x,label\n" + "".join(f"p{n},{n},{n % 2}\n" for n in range(30))
    with pytest.raises(InputError, match=r"'id' holds 30 different texts.*data\.ignore"):
        load(content, column=None)
    assert load(content, column=None, ignore=["ID"]).spec.features == ("x",)


def test_numbered_classes_and_clients_are_ordered_by_value():
    data = load("site,x,label\n10,1,10\n9,2,9.0\n2,3,9\n")
    assert (data.groups.tolist(), data.spec.classes) == ([2, 1, 0], ("9", "10"))


def test_a_regression_in_large_units_learns_and_reports_in_them(run):
    rows = [(n % 3, n * 37 % 101, 300_000 + 2000.5 * (n * 37 % 101)) for n in range(300)]
    Path("t.csv").write_text("site,area,price\n" + "".join(f"{s},{a},{p}\n" for s, a, p in rows))
    keys = {"data.name": "table", "data.path": "t.csv", "model.name": "linear", "rounds": 15}
    result = run(keys | {"partition.kind": "column", "partition.column": "site"})
    assert result.metrics[0]["cohort"] == 3
    assert result.summary["test_rmse"] < 10 < result.metrics[0]["test_rmse"]


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_any_number_is_read_back_exactly_with_either_mark(value):
    assert parse(repr(value), ".") == parse(repr(value).replace(".", ","), ",") == value


@given(
    rows=st.lists(
        st.lists(
            st.text('ab é,;"\n', min_size=1).filter(lambda t: t == t.strip()),
            min_size=3,
            max_size=3,
        ),
        min_size=1,
        max_size=6,
    ),
    delimiter=st.sampled_from(",;\t"),
)
def test_any_quoted_text_is_read_back(rows, delimiter):
    with Path("t.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL).writerows([list("xyz"), *rows])
    columns = read_table(Path("t.csv")).columns.values()
    assert list(map(tuple, columns)) == list(zip(*rows, strict=True))


@settings(max_examples=60)
@given(
    values=st.lists(st.integers(-999, 999), min_size=6, max_size=6),
    delimiter=st.sampled_from(",;\t|"),
    comma=st.booleans(),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    above=st.sampled_from([[], ["Messwerte März"], ["# exported", ""]]),
    spelling=st.sampled_from([str, str.upper, " {} ".format]),
    blank_rows=st.booleans(),
)
def test_any_mix_of_a_spreadsheets_habits_gives_the_same_numbers(
    values, delimiter, comma, encoding, line_end, above, spelling, blank_rows
):
    rows = [[f"{value / 4:.2f}" for value in values[k : k + 2]] for k in (0, 2, 4)]
    rows = [[f'"{c.replace(".", ",")}"' if comma else c for c in row] for row in rows]
    lines = [delimiter.join(map(spelling, ["länge", "min_effort"])), *map(delimiter.join, rows)]
    lines[2:2] = ["", delimiter] * blank_rows
    Path("t.csv").write_bytes(line_end.join(above + lines).encode(encoding))
    table = read_table(Path("t.csv"))
    columns = [Numbers(table, None, "").column(table.find(n)) for n in ("länge", "min_effort")]
    assert [v * 4 for row in zip(*columns, strict=True) for v in row] == values


@settings(max_examples=300)
@given(st.binary(max_size=40) | st.text('01.,;\t\n"# a-', max_size=40).map(str.encode))
def test_whatever_a_file_holds_each_reader_reads_it_or_says_why_not(content):
    def numbers(path):
        table = read_table(path)
        return [Numbers(table, None, "").column(name) for name in table.columns]

    Path("any").write_bytes(content)
    for reader in (numbers, Draft.read, lambda path: read_edge_list(path, 12)):
        try:
            assert reader(Path("any"))
        except InputError as error:
            assert "any" in str(error)  # noqa: PT017
