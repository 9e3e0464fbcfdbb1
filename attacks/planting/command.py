"""`fedsim plant`."""

from pathlib import Path
from typing import Annotated

import typer

from fedsim.cli.common import AcceptChanges, TrustCode, print_table

from ..commands import MovedModel, ResultFolder, print_paragraphs


def plant(
    source: Annotated[Path, typer.Argument(metavar="DIR", help="A run with record.truth = true.")],
    rounds: Annotated[int, typer.Option(metavar="N", min=1, help="Rounds of lying.")] = 20,
    seed: Annotated[int, typer.Option(metavar="N", min=0, help="For the traps.")] = 0,
    model: MovedModel = None,
    out: ResultFolder = None,
    trust_code: TrustCode = False,
    accept_changes: AcceptChanges = False,
) -> None:
    """Simulate a server that plants weights, and reads samples out of the secure sum."""
    from . import api

    result = api.plant(
        source,
        rounds=rounds,
        seed=seed,
        model=model,
        out=out,
        trust_code=trust_code,
        accept_changes=accept_changes,
    )
    print_paragraphs(" ".join(result["findings"]), result["threat_model"])
    print_table([["folder", result["folder"]]])
    print("", *result["caveats"], sep="\n")
