"""A table of text, for a terminal and for LaTeX."""

import re
import textwrap
import unicodedata
from dataclasses import dataclass

from fedsim.core.columns import aligned

_LATEX = {c: f"\\{c}" for c in "&%$#_{}"} | {c: f"{{{c}}}" for c in "[]*"}
_LATEX |= {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': "''",
    "±": r"$\pm$",
}
# pdfLaTeX has no Greek in text, and names of settings often do.
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi"
_GREEK += " mathit{o} pi rho varsigma sigma tau upsilon phi chi psi omega"
_LATEX |= {chr(0x3B1 + k): f"$\\{name}$" for k, name in enumerate(_GREEK.split())}
# What LaTeX sets in any font encoding: these letters, and plain ones with one such accent.
_SAFE = re.compile("[ -~ßæÆøØœŒłŁ°]|[A-Za-z][\u0300-\u0304\u0306-\u0308\u030a-\u030c\u0327]")


class Bold(str):
    """A cell to be set in bold."""

    is_bold = True


class Tied(str):
    """A cell to be underlined."""

    is_tied = True


@dataclass(frozen=True)
class ResultTable:
    header: list[str]
    blocks: list[list[list[str]]]
    """Groups of rows, with a rule between them."""
    named: int
    """So many columns at the left hold names, and the others numbers."""
    caption: str

    @property
    def rows(self) -> list[list[str]]:
        return [row for block in self.blocks for row in block]

    def as_text(self) -> str:
        """For a terminal, where a star stands for bold and a tilde for a tie."""
        signs: dict[type, str] = {Bold: " *", Tied: " ~"}
        rows = [[cell + signs.get(type(cell), "") for cell in row] for row in self.rows]
        caption = aligned([[self.caption.replace("Bold:", "*:").replace("Underlined:", "~:")]])
        return f"{aligned([self.header, *rows])}\n{textwrap.fill(caption, 100)}"

    def as_latex(self) -> str:
        left = self.named
        # Headings on two lines keep the table within a page's width.
        titles = [_two_lines(title) for title in self.header[left:]]
        lines = [
            r"% Needs \usepackage{booktabs}. A caption for it:",
            f"% {_latex(self.caption)}",
            r"{\small\setlength{\tabcolsep}{4pt}%",
            f"\\begin{{tabular}}{{{'l' * left}{'r' * len(titles)}}}",
            r"\toprule",
            " & ".join([*map(_latex, self.header[:left]), *titles]) + r" \\",
        ]
        for block in self.blocks:
            lines.append(r"\midrule")
            lines += [
                " & ".join([*map(_latex, row[:left]), *map(_number, row[left:])]) + r" \\"
                for row in block
            ]
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}"]) + "\n"


def _number(cell: str) -> str:
    text = re.sub(r"(?<![\w-])[-+](?=\d)", r"$\g<0>$", _latex(cell))
    text = re.sub(r"(?<=\d)e([-+]\d+)", lambda found: f"$\\cdot 10^{{{int(found[1])}}}$", text)
    if isinstance(cell, Tied):
        return f"\\underline{{{text}}}"
    return f"\\textbf{{{text}}}" if isinstance(cell, Bold) else text


def _two_lines(title: str) -> str:
    spaces = [found.start() for found in re.finditer(", " if ", " in title else " ", title)]
    if len(title) < 14 or not spaces:
        return _latex(title)
    cut = min(spaces, key=lambda place: abs(place - len(title) / 2))
    return f"\\shortstack[r]{{{_latex(title[:cut])}\\\\{_latex(title[cut + 1 :])}}}"


def _latex(text: str) -> str:
    """A character that pdfLaTeX could not set is given by its number."""
    escaped = "".join(
        _LATEX.get(c) or (c if _is_safe(c) else f"{{[}}U+{ord(c):04X}{{]}}")
        for c in " ".join(unicodedata.normalize("NFC", text).split())
    )
    return re.sub(r"-(?=-)", "-{}", escaped)


def _is_safe(character: str) -> bool:
    return ord(character) < 0x180 and bool(_SAFE.fullmatch(unicodedata.normalize("NFD", character)))
