"""Writing columns of values in the ways in which people save tables."""

import csv
import gzip
import io
from dataclasses import dataclass
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet for cell in row if cell.data_type == "f"):
            cell.data_type = "s"  # a text that begins with "="
    book.save(path)


def write_parquet(path, **columns):
    pyarrow.parquet.write_table(pa.table(columns), path)


@dataclass
class Saving:
    suffix: str
    delimiter: str
    decimal: str
    groups_digits: bool
    encoding: str
    line_end: str
    missing: str
    above: list

    @classmethod
    def drawn(cls, draw):
        return cls(
            suffix=draw.choice([".csv", ".csv", ".csv", ".csv.gz", ".xlsx", ".parquet"]),
            delimiter=draw.choice(",;\t|"),
            decimal=draw.choice(".,"),
            groups_digits=draw.random() < 0.5,
            encoding=draw.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252", "mac_roman"]),
            line_end=draw.choice(["\n", "\r\n", "\r"]),
            missing=draw.choice(["", "NA", "n/a"]),
            above=draw.choice([[], [["Study of 2024"], []], [["# exported"]]]),
        )

    def write(self, stem, columns, draw):
        """The keys of `[data]` that the file needs."""
        path, keys = Path(stem + self.suffix), {}
        rows = [list(columns), *map(list, zip(*columns.values(), strict=True))]
        rows.insert(draw.randint(2, len(rows)), [])
        if self.suffix == ".parquet":
            write_parquet(path, **columns)
        elif self.suffix == ".xlsx":
            write_workbook(path, Notes=[["see"], ["below"]], Data=self.above + rows)
            keys["sheet"] = "Data"
        else:
            text = io.StringIO()
            quoting = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
            options = {"delimiter": self.delimiter, "quoting": quoting}
            csv.writer(text, lineterminator="\n", **options).writerows(
                map(self._written, row) for row in self.above + rows
            )
            content = text.getvalue().replace("\n", self.line_end).encode(self.encoding)
            path.write_bytes(gzip.compress(content) if self.suffix.endswith("gz") else content)
            keys |= {"encoding": self.encoding} if self.encoding == "mac_roman" else {}
            keys |= {"decimal": self.decimal} if self.groups_digits else {}
        return keys | {"path": str(path)}

    def _written(self, value):
        if value is None or isinstance(value, str):
            return self.missing if value is None else value
        written = f"{value:,}" if self.groups_digits else str(value)
        return written.translate(str.maketrans(".,", ",.")) if self.decimal == "," else written
