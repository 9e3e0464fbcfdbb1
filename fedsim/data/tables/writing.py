"""Writing users' text into tables, so that it stays text."""


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula; an apostrophe stops that."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
