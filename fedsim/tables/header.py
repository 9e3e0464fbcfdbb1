"""Finding the row of column names among a table's first rows."""

from collections.abc import Sequence

from fedsim.tables.notation import are_mostly_numbers, is_missing, is_number

JUDGED_ROWS = 200


def header_position(rows: Sequence[list[str]]) -> int:
    """The rows above it are titles. If there is no header, this is a row of data."""
    filled = [sum(map(bool, cells)) for cells in rows]
    typical = sorted(filled)[len(filled) // 2] if filled else 0

    def is_comment(position: int) -> bool:
        return rows[position][0].startswith("# ") and filled[position] < max(filled)

    # An index column, as pandas and R write it, has no name.
    full = (p for p, cells in enumerate(rows) if filled[p] + (not cells[0]) >= typical)
    first = next((position for position in full if not is_comment(position)), len(rows))
    if first == len(rows):
        return first
    # A header with blank cells is less full than the data below it.
    below, width = rows[first + 1 :], used_width(rows[first])
    for position in range(first, -1, -1):
        cells = rows[position]
        if not looks_like_data(cells, below):
            spans = used_width(cells) >= width or min(len(cells), 2 * filled[position]) >= width
            return position if spans and not is_comment(position) else first
    return first


def looks_like_data(cells: Sequence[str], below: Sequence[list[str]]) -> bool:
    """Whether more of the cells are like those in their columns than unlike them."""
    others, votes = [row for row in below if row != cells], 0
    for position, cell in enumerate(cells):
        if is_missing(cell):
            continue
        column = [row[position] for row in others if position < len(row)]
        if cell in column or (is_number(cell) and any(map(is_number, column))):
            votes += 1
        elif are_mostly_numbers(column):
            return False
        elif 2 * len(set(column)) <= len(column):
            votes -= 1
    is_numeric = all(is_number(cell) or is_missing(cell) for cell in cells)
    return votes > 0 or is_numeric or _recurs_often(cells, below)


def could_be_names(cells: Sequence[str], below: Sequence[list[str]]) -> bool:
    """Of a row that looks like data: whether it has words, and none is a value of its column."""
    words = [(p, cell) for p, cell in enumerate(cells) if not (is_missing(cell) or is_number(cell))]
    others = [row for row in below if row != cells]
    recurs = any(row[p : p + 1] == [word] for p, word in words for row in others)
    return bool(words) and not recurs and not _recurs_often(cells, below)


def _recurs_often(cells: Sequence[str], below: Sequence[list[str]]) -> bool:
    """More often than the header of files that were joined."""
    return sum(row == cells for row in below) > max(1, len(below) / 4)


def used_width(cells: Sequence[str]) -> int:
    return max(position + 1 for position, cell in enumerate(cells) if cell)
