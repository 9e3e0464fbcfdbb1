"""`fedsim audit`."""

from pathlib import Path
from typing import Annotated

import typer

from fedsim.cli.common import Overrides, TrustCode, parse_overrides, print_table
from fedsim.experiments.scenario.draft import parse_grid

from ..commands import Iterations, MethodName, print_paragraphs, without_none


def audit(
    scenario: Annotated[
        str, typer.Argument(help="A TOML file or a bundled name.")
    ] = "audit-digits",
    noise: Annotated[
        str | None, typer.Option(metavar="A,B,C", help="Noise multipliers. Default: 0 to 1.")
    ] = None,
    method: MethodName = "auto",
    iterations: Iterations = None,
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder. Default: runs/SCENARIO-audit.")
    ] = None,
    trust_code: TrustCode = False,
) -> None:
    """Measure accuracy, epsilon, membership and reconstruction over levels of noise."""
    from fedsim.experiments.runs.trust import Consent

    from .findings import findings
    from .run import run_audit
    from .tables import phase_table, run_table

    noises = None if noise is None else parse_grid(f"noise={noise}")[1]
    options = without_none(iterations=iterations)
    levels, folder = run_audit(
        scenario, parse_overrides(overrides), noises, out, method, options, Consent(trust_code)
    )
    print_paragraphs(*findings(levels))
    for table in (run_table, phase_table):
        print_table(table(levels))
        print()
    files = {"with samples": "audit.html", "to hand on": "findings.html", "picture": "audit.png"}
    print_table([[purpose, str(folder / name)] for purpose, name in files.items()])
