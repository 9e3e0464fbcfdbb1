"""Parquet files, workbooks, and folders of tables."""

import datetime
import decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from saved_tables import write_parquet, write_workbook

from fedsim import InputError
from fedsim.data.dataset import load_dataset
from fedsim.data.source import Wanted
from fedsim.data.sources.table import CsvTable
from fedsim.data.sources.text import TextTable

FRAME = pd.DataFrame(
    {
        "dose": [1.234, None, 0.1 + 0.2, -4e-9],
        "visits": [1, 2, 2, 10**12],
        "smokes": [True, False, False, True],
        "town": pd.Categorical(["Oslo", None, "Ayr", "Oslo"]),
        "ill": [1.0, 0.0, 0.0, 1.0],
    },
    index=[7, 3, 9, 4],
)


def load(path, column=None, source=CsvTable, **options):
    return load_dataset(source(path=path, test_fraction=0, **options), Wanted(column=column))


@pytest.mark.parametrize("mark", [None, ","])
@pytest.mark.parametrize(("name", "writer"), [("t.parquet", "to_parquet"), ("t.xlsx", "to_excel")])
def test_what_pandas_wrote_comes_back_whatever_the_decimal_mark(name, writer, mark):
    getattr(FRAME, writer)(name)
    data = load(name, decimal=mark)
    wanted = [[1.234, 1, 2, 2], [np.nan, 2, 1, 0], [0.1 + 0.2, 2, 1, 1], [-4e-9, 1e12, 2, 2]]
    np.testing.assert_allclose(data.train.inputs, wanted, rtol=0 if "parquet" in name else 1e-15)
    assert (data.spec.classes, data.train.targets.tolist()) == (("0", "1"), [1, 0, 0, 1])
    assert data.spec.feature_columns == ("dose", "visits", "smokes", "town")


def test_parquets_other_types():
    days = [datetime.date(2024, 1, 1) + datetime.timedelta(n % 30) for n in range(90)]
    prices, lists = [decimal.Decimal("1.500")] * 90, [[0], [0, 1]] * 45
    write_parquet("t.parquet", day=days, price=prices, blob=[b"\xff"] * 90, tags=lists)
    with pytest.raises(InputError, match="'day' holds 30 different dates"):
        load("t.parquet")
    with pytest.raises(InputError, match="the labels are lists"):
        load("t.parquet", ignore=["day", "blob"])
    data = load("t.parquet", ignore=["day", "blob"], task="classification", decimal=",")
    assert data.train.inputs.unique().tolist() == [1.5]


def test_a_workbook_as_people_keep_it():
    rows = [["Ward 4, spring"], [], [None, "mass", "as text", "ill"]]
    rows += [[None, 1.5, "1,5", "no"], [], [None, 2, "1.200,0", "yes"], [None, 4, " ", "no"]]
    write_workbook("t.xlsx", Empty=[], Data=[*rows, [None, 7.5, None, "Total"]])
    np.testing.assert_equal(
        load("t.xlsx").train.inputs.numpy(), [[1.5, 1.5], [2, 1200], [4, np.nan]]
    )
    write_workbook("t.xlsx", Data=[*rows, [None, "#DIV/0!", "1", "no"]], Old=rows)
    with pytest.raises(InputError, match=r"the sheets 'Data', 'Old'\. Name one with data\.sheet"):
        load("t.xlsx")
    with pytest.raises(InputError, match="row 8, column 'mass': '#DIV/0!'"):
        load("t.xlsx", sheet="data")
    with pytest.raises(InputError, match=r"no sheet 'Dat'\. Did you mean 'Data'"):
        load("t.xlsx", sheet="Dat")


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet"])
def test_a_damaged_or_empty_file_is_named(name):
    Path(name).write_text("x,y\n1,a\n")
    with pytest.raises(InputError, match=f"Cannot read {name}"):
        load(name)
    write_workbook(name, Empty=[]) if "xlsx" in name else write_parquet(name, x=[], y=[])
    with pytest.raises(InputError, match=f"{name} has no rows"):
        load(name)


@pytest.fixture
def sites():
    Path("sites").mkdir()
    Path("sites/site 10.csv").write_text("x,note,ill\n1.5,dull,no\n1.234,fine,yes\n")
    Path("sites/site 2.CSV").write_text("Ill;X;Note\nNO;1.234;dull\n;1;x\nno;2,5;dull\n")
    write_workbook("sites/west.xlsx", Data=[["x", "note", "ill"], [7.25, "fine", "maybe"]])
    for stray in ("~$west.xlsx", "._site 2.CSV", "README.md"):
        Path("sites", stray).write_bytes(b"\0")
    return Path("sites")


def test_each_file_of_a_folder_is_a_client_with_a_notation_of_its_own(sites):
    data = load(sites, "client")
    assert data.train.inputs[:, 0].tolist() == [1.5, 1.234, 1234, 2.5, 7.25]
    for own in (data, load(sites, "client", TextTable, text="note", target="ill")):
        assert [own.group_names[n] for n in own.groups] == [
            *["site 10"] * 2,
            *["site 2"] * 2,
            "west",
        ]
        labels = [own.spec.classes[n] for n in own.train.targets]
        assert labels == ["no", "yes", "no", "no", "maybe"]


def test_a_folders_mistakes_name_the_file(sites, caplog):
    load(sites)
    assert "pooling its 3 files. To make each a client" in caplog.text
    (sites / "z.csv").write_text("x,note,age,ill\n1,fine,3,no\noops,fine,4,no\n")
    with pytest.raises(InputError, match=r"site 10\.csv has no column 'age'"):
        load(sites, "client")
    with pytest.raises(InputError, match=r"z\.csv, line 3, column 'x': 'oops'"):
        load(sites, "client", ignore=["age"])


def test_numbers_that_start_again_in_each_file_are_identifiers():
    Path("sites").mkdir()
    for site in "ab":
        rows = (f"{n},0.{n},{n % 2}\n" for n in range(15))
        Path(f"sites/{site}.csv").write_text("number,x,ill\n" + "".join(rows))
    with pytest.raises(InputError, match="'number' numbers the rows"):
        load("sites", "client")


def test_a_test_file_is_the_test_set_unless_it_has_no_targets(caplog):
    Path("d").mkdir()
    Path("d/train.csv").write_text("x,ill\n1,no\n3,yes\n")
    Path("d/test.csv").write_text("ill,x\nyes,100\n")
    data = load("d")
    assert (data.held_out["test"].inputs.tolist(), data.spec.fill) == ([[100]], (2,))
    Path("d/test.csv").write_text("x\n100\n")
    assert not load("d").held_out
    assert "test.csv, which has no 'ill'" in caplog.text
