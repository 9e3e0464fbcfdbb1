"""Tables that could be misread in silence: their encodings, headers and identifiers."""

import io
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from fedsim import InputError
from fedsim.data.dataset import load_dataset
from fedsim.data.source import Wanted
from fedsim.data.sources.function import DataFunction
from fedsim.data.sources.table import CsvTable
from fedsim.data.tables.notation import is_missing, parse
from fedsim.data.tables.numbers import Numbers
from fedsim.data.tables.reading import read_table


def load(content, column=None, spec=None, **options):
    Path("t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    source = CsvTable(path="t.csv", test_fraction=0, **options)
    return load_dataset(source, Wanted(column=column, spec=spec))


def with_codes(codes):
    return "x,code,label\n" + "".join(f"{n}.5,{c},{'ab'[n % 2]}\n" for n, c in enumerate(codes * 2))


@pytest.mark.parametrize(
    ("encoding", "notice"), [("utf-8-sig", ""), ("utf-16", "UTF-16"), ("cp1252", "Windows-1252")]
)
@pytest.mark.parametrize("name", ["°C", "µg", "£", "año"])
def test_a_short_file_is_read_in_its_encoding_which_is_named(encoding, notice, name, caplog):
    assert load(f"{name},y\n1,a\n2,b\n".encode(encoding)).spec.features == (name,)
    assert notice in caplog.text
    assert bool(caplog.text) == bool(notice)


def test_one_accent_at_the_end_of_a_long_file_decides_its_encoding():
    content = "x,y\n" + "1.5,tea\n" * 30_000 + "2,café\n"
    assert load(content.encode("cp1252")).spec.classes == ("café", "tea")


def test_another_encoding_can_be_named(caplog):
    content = "вес,сорт\n1,рожь\n2,овёс\n".encode("cp1251")
    assert load(content, encoding="windows-1251").spec.classes == ("овёс", "рожь")
    assert not caplog.text
    load(content)
    assert "set data.encoding" in caplog.text
    with pytest.raises(InputError, match=r"is not UTF-8 text.*data\.encoding"):
        load(content, encoding="utf-8")
    with pytest.raises(ValidationError, match="name of an encoding"):
        load(content, encoding="base64")


def test_a_data_function_keeps_its_own_argument_called_encoding():
    def data(encoding):
        return torch.ones(4, len(encoding)), torch.arange(4) % 2

    source = DataFunction.wrapping(data)(encoding="one-hot")
    assert load_dataset(source, Wanted()).spec.input_shape == (7,)


def test_a_file_that_is_no_text_is_called_what_it_is():
    with zipfile.ZipFile(workbook := io.BytesIO(), "w") as archive:
        archive.writestr("xl/worksheets/sheet1.xml", "<worksheet/>")
    for content, kind in [
        (workbook.getvalue(), "spreadsheet.*workbook"),
        (b"PAR1\x15\x04\x15\0", "parquet"),
        (bytes(range(1, 100)), "octet-stream.*binary"),
    ]:
        with pytest.raises(InputError, match=f"not a text file.*{kind}"):
            load(content)


@pytest.mark.parametrize(
    ("header", "features", "target"),
    [
        ("a,,c,kind", ("a", "column 2", "c"), "kind"),
        (",,c,kind", ("column 1", "column 2", "c"), "kind"),
        ("a,b,c,", ("a", "b", "c"), "column 4"),
        ("Field notes,,,\n,,,kind", ("column 1", "column 2", "column 3"), "kind"),
    ],
)
def test_a_header_with_blank_cells_is_still_the_header(header, features, target, caplog):
    data = load(header + "".join(f"\n{n}.5,0.{n},-{n},{'uv'[n % 2]}" for n in range(6)))
    assert (data.spec.features, data.spec.targets, len(data.train)) == (features, (target,), 6)
    assert "has no name" in caplog.text


@pytest.mark.parametrize(
    "row", ["{n}.5,0.{n},{kind}", "1,1,{kind}", "red,{kind}", "{n},7,{odd}", "p{n},{odd}"]
)
@pytest.mark.parametrize("target", [None, "kind"])
def test_a_table_without_a_header_is_refused(row, target):
    rows = [row.format(n=n, kind="uv"[n % 2], odd=n % 2) for n in range(8)]
    with pytest.raises(InputError, match=r"line 1 holds data.*Add a header row"):
        load("\n".join(rows), target=target)


@pytest.mark.parametrize(("header", "is_doubtful"), [("0,1,2,y", False), ("400.5,410,420,y", True)])
def test_numbers_can_be_column_names(header, is_doubtful, caplog):
    assert len(load(header + "\n1,2,3,u\n4,5,6,v" * 3).train) == 6
    assert ("is taken for the column names" in caplog.text) == is_doubtful


def test_a_title_that_is_as_wide_as_the_table_is_mentioned(caplog):
    load("Survey, spring\ncolour,kind" + "\nred,u\nblue,v" * 3)
    assert "line 1 is taken for the column names (Survey, spring). If it is a title" in caplog.text


@pytest.mark.parametrize(
    "codes",
    [
        ["007", "07", "7"],
        ["2.1", "2.10", "2.2"],
        ["100", "1e2", "200"],
        ["-12345678901234567892", "-12345678901234567891", "12345678901234567891"],
    ],
)
def test_different_codes_stay_apart_as_categories_clients_and_classes(codes):
    content = with_codes(codes)
    assert load(content, categorical=["code"]).spec.categories == {"code": tuple(codes)}
    assert load(content, column="code").groups.tolist() == [0, 1, 2] * 2
    data = load(content, target="code", task="classification")
    assert (data.spec.classes, data.train.targets.tolist()) == (tuple(codes), [0, 1, 2] * 2)
    for number, code in enumerate(codes):
        on_a_device = load(with_codes([code]), spec=data.spec)
        assert on_a_device.train.targets.tolist() == [number] * 2


def test_what_is_kept_apart_or_merged_is_mentioned(caplog):
    load(with_codes(["1", "1.0", "Oslo", "Oslo", "oslo"]), column="code")
    assert "'1' and '1.0' are kept apart" in caplog.text
    assert "taking 'oslo' for 'Oslo'" in caplog.text


def test_a_device_finds_the_classes_of_a_format_1_specification():
    spec = load(with_codes(["1", "2"]), target="code").spec
    spec = spec.model_copy(update={"classes": ("1", "1.23456789012346e+17")})
    data = load(with_codes(["123456789012345678", "01", "1.0"]), spec=spec)
    assert data.train.targets.tolist() == [1, 0, 0] * 2


def test_categories_become_indicators_only_for_the_model_and_the_checksum():
    data = load("a,x,none,b,y\nq,1,,s,0\np,2,,,1\nr,6,,t,0\n", standardize=False)
    expected = np.array([[1.0, 0, 1, 0, 1, 0], [2, 1, 0, 0, 0, 0], [6, 0, 0, 1, 0, 1]])
    assert data.train.inputs.shape == (3, 3)
    assert data.spec.prepare(data.train, torch.float32).inputs.tolist() == expected.tolist()
    assert data.spec.fill == tuple(expected.mean(axis=0))
    owners, labels = np.zeros(3, "<i8"), np.array([0, 1, 0], "<i8")
    whole = b"".join(part.tobytes() for part in (owners, expected, labels))
    assert data.checksum(owners) == f"{zlib.crc32(whole):08x}"


def test_too_many_categories_for_the_memory_are_refused(monkeypatch):
    monkeypatch.setattr("fedsim.core.limits.memory", lambda: 8 * 200 * 100 - 1)
    with pytest.raises(InputError, match="each of the 100 values of 'code'"):
        load(with_codes([f"c{n}" for n in range(100)]))


def test_a_category_called_total_is_no_row_of_totals():
    assert len(load("kind,x,y\npart,1,a\npart,2,b\ntotal,7,a\n").train) == 3


def test_a_long_table_keeps_its_order_its_bits_and_its_lines():
    values = np.random.default_rng(0).standard_normal(70_000)
    rows = [f"{value!r},a" for value in values.tolist()]
    rows[5] = rows[5].replace("a", '"in\nthree\nlines"')
    rows[40_000] += ",,"
    Path("t.csv").write_text("Title\nx,y\n" + "\n".join(rows))
    table = read_table(Path("t.csv"))
    assert np.array_equal(Numbers(table, None, "").column("x"), values)
    Path("t.csv").write_text("x,y\n" + "\n".join([*rows, "oops,a"]))
    with pytest.raises(InputError, match="line 70004, column 'x': 'oops'"):
        Numbers(read_table(Path("t.csv")), None, "").column("x")


@settings(max_examples=150, derandomize=True)
@given(
    cells=st.lists(
        st.text("0159+-.,e", min_size=1, max_size=5)
        | st.floats().map(repr)
        | st.sampled_from(["NA", "0x10", "1_0", "nan(1)", "+-1", "1e999", "5%"]),
        min_size=1,
        max_size=3,
    ),
    mark=st.sampled_from(".,"),
)
def test_a_whole_column_is_read_as_its_cells_are_one_by_one(cells, mark):
    Path("t.csv").write_text("sep=;\nx;y\n" + "".join(f"{cell};a\n" for cell in ["1", *cells]))
    numbers = Numbers(read_table(Path("t.csv")), mark, "")
    expected = [np.nan if is_missing(cell) else parse(cell, mark) for cell in cells]
    if None in expected or np.isinf(expected).any():
        with pytest.raises(InputError, match="not a finite number"):
            numbers.column("x")
    else:
        assert numbers.column("x")[1:].tobytes() == np.array(expected).tobytes()
