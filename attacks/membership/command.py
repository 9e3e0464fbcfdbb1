"""`fedsim membership`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fedsim.cli.common import AcceptChanges, TrustCode, print_table

from ..commands import CohortSum, Device, MovedModel, ResultFolder, Rounds, print_paragraphs


def membership(
    source: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")],
    round: Annotated[int | None, typer.Option(metavar="R", help="Default: all recorded.")] = None,
    rounds: Rounds = None,
    client: Annotated[int | None, typer.Option(metavar="C", help="Default: all recorded.")] = None,
    cohort_sum: CohortSum = False,
    seed: Annotated[int, typer.Option(metavar="N", min=0, help="For the canaries.")] = 0,
    model: MovedModel = None,
    out: ResultFolder = None,
    device: Device = "auto",
    trust_code: TrustCode = False,
    accept_changes: AcceptChanges = False,
) -> None:
    """Test whether updates and the final model tell which samples were trained on."""
    from .api import infer_membership

    result = infer_membership(
        source,
        round=round,
        rounds=rounds,
        client=client,
        cohort_sum=cohort_sum,
        seed=seed,
        model=model,
        out=out,
        device=device,
        trust_code=trust_code,
        accept_changes=accept_changes,
    )
    print_paragraphs(" ".join(result["findings"]), result["threat_model"])
    tests: dict[str, Any] = {result["source"]: result, "the final model": result.get("final_model")}
    rows = [
        [name, f"{own['auc']:.3f}", f"{own['tpr_at_1_percent']:.3f}"]
        + [f"{own[count]:,}" for count in ("members", "non_members")]
        for name, own in tests.items()
        if own
    ]
    header = ["", "AUC", "found at 1% false alarms", "members", "non-members"]
    print_table([header, *rows, ["a blind guess", "0.500", "0.010", "", ""]])
    print(f"\ntest     {', '.join(dict.fromkeys(update['test'] for update in result['updates']))}")
    print(f"picture  {Path(result['folder'], 'roc.png')}\n")
    print_paragraphs(" ".join(result["caveats"]))
