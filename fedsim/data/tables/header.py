"""Finding the row of column names among a table's first rows."""

import re
from collections.abc import Collection, Sequence

from fedsim.core.storage.text_files import fold
from fedsim.data.tables.notation import are_mostly_numbers, is_missing, is_number

SNIFFED_ROWS = 200

Rows = Sequence[list[str]]


def folded_name(name: str) -> str:
    """A column's name without the differences of case and of what parts its words."""
    return re.sub(r"[\s_-]+", "", fold(name))


def has_names(cells: list[str], names: Collection[str]) -> bool:
    return len(cells) >= len(names) and {*map(folded_name, names)} <= {*map(folded_name, cells)}


def find_header(rows: Rows, names: Collection[str] = ()) -> tuple[int, list[str]]:
    """The header's position and cells, or a data row's if there is none. Rows above are titles.

    `names` are known to be in it, which settles it where the rows are too few to tell.
    """
    likeliest = _likeliest_header(rows)
    candidates = [likeliest, *enumerate(rows)]
    return next((found for found in candidates if has_names(found[1], names)), likeliest)


def _likeliest_header(rows: Rows) -> tuple[int, list[str]]:
    filled = [sum(map(bool, cells)) for cells in rows]
    typical = sorted(filled)[len(filled) // 2]

    def is_comment(position: int) -> bool:
        return rows[position][0].startswith("# ") and filled[position] < max(filled)

    # An index column, as pandas and R write it, has no name.
    full = (p for p, cells in enumerate(rows) if filled[p] + (not cells[0]) >= typical)
    first = next(position for position in full if not is_comment(position))
    # A header with blank cells is less full than the data below it.
    below, width = rows[first + 1 :], used_width(rows[first])
    for position in range(first, -1, -1):
        cells = rows[position]
        if position < first and _lacks_cell_for_row_numbers(cells, rows[position + 1 :]):
            return position, ["", *cells]
        if not looks_like_data(cells, below):
            spans = used_width(cells) >= width or min(len(cells), 2 * filled[position]) >= width
            if spans and not is_comment(position):
                return position, cells
            break
    return first, rows[first]


def looks_like_data(cells: list[str], below: Rows) -> bool:
    """Whether more of the cells are like those in their columns than unlike them."""
    others, votes = [row for row in below if row != cells], 0
    for position, cell in enumerate(cells):
        if is_missing(cell):
            continue
        column = _column(others, position)
        if cell in column or (is_number(cell) and any(map(is_number, column))):
            votes += 1
        elif are_mostly_numbers(column):
            return False
        elif _has_few_values(column):
            votes -= 1
    is_numeric = all(is_number(cell) or is_missing(cell) for cell in cells)
    return votes > 0 or is_numeric or _recurs_often(cells, below)


def looks_like_names(cells: list[str], below: Rows) -> bool:
    """Whether the cells are all words that their columns lack, and one column has few values."""
    columns = [_column(below, position) for position in range(len(cells))]
    pairs = [(cell, column) for cell, column in zip(cells, columns, strict=True) if cell]
    are_new = not any(is_number(cell) or is_missing(cell) or cell in c for cell, c in pairs)
    return are_new and any(_has_few_values(column) for _, column in pairs)


def could_be_names(cells: list[str], below: Rows) -> bool:
    """Whether a row that looks like data could be names, such as years or wavelengths."""
    others = [row for row in below if row != cells]
    pairs = [(cell, _column(others, p)) for p, cell in enumerate(cells) if not is_missing(cell)]
    words = [(cell, column) for cell, column in pairs if not is_number(cell)]
    if not words or _recurs_often(cells, below) or any(cell in column for cell, column in words):
        return False
    if counts_up(cells) or any(_has_few_values(column) for _, column in words):
        return True
    return not any(cell in column and _has_few_values(column) for cell, column in pairs)


def counts_up(cells: list[str]) -> bool:
    """Whether the numbers among the cells are consecutive."""
    numbers = [float(cell) if cell.isdecimal() else -1 for cell in cells if is_number(cell)]
    return len(numbers) > 2 and numbers == [numbers[0] + step for step in range(len(numbers))]


def used_width(cells: list[str]) -> int:
    return max(position + 1 for position, cell in enumerate(cells) if cell)


def _lacks_cell_for_row_numbers(cells: list[str], below: Rows) -> bool:
    """Whether the header has no cell for the row numbers, as R's `write.table` saves it."""
    wanted = [(str(number), len(cells) + 1) for number in range(1, len(below) + 1)]
    return all(cells) and [(row[0], len(row)) for row in below] == wanted


def _column(rows: Rows, position: int) -> list[str]:
    return [row[position] for row in rows if position < len(row)]


def _has_few_values(column: list[str]) -> bool:
    return len(column) > 1 and 2 * len(set(column)) <= len(column) + 1


def _recurs_often(cells: list[str], below: Rows) -> bool:
    """Whether the row recurs more often than the header of concatenated files would."""
    return sum(row == cells for row in below) > max(1, len(below) / 4)
