"""`fedsim predict` and `fedsim export`."""

import sys
from pathlib import Path
from typing import Annotated, cast

import typer

from fedsim.cli.common import AcceptChanges, TrustCode
from fedsim.core.errors import InputError
from fedsim.core.storage.atomic import write_atomically
from fedsim.core.storage.folders import require_empty
from fedsim.data.tables.notation import DecimalMark
from fedsim.data.tables.writer import to_csv

Run = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]
Client = Annotated[
    str | None,
    typer.Option(metavar="C", help="Use the model that serves this client: a number or a site."),
]
Module = Annotated[
    str | None,
    typer.Option(
        "--model", metavar="FILE.py:NAME", help="The run's model, if it was live or moved."
    ),
]


def predict(
    folder: Run,
    inputs: Annotated[
        Path,
        typer.Argument(
            metavar="INPUT",
            help="A table, a .txt with a text a line, images, or a .npy or .npz file.",
        ),
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="A new file. Default: print the rows.")
    ] = None,
    encoding: Annotated[str | None, typer.Option(help="The input's, such as cp1251.")] = None,
    decimal: Annotated[str | None, typer.Option(help="Its decimal mark, if not the run's.")] = None,
    sheet: Annotated[str | None, typer.Option(help="Its worksheet, if not the run's.")] = None,
    column: Annotated[str | None, typer.Option(help="Its texts' column, if not the run's.")] = None,
    client: Client = None,
    module: Module = None,
    trust_code: TrustCode = False,
    accept_changes: AcceptChanges = False,
) -> None:
    """Apply a run's model to new rows, images or texts."""
    if out is not None and (out.exists() or not out.parent.is_dir()):
        raise InputError(
            f"--out {out}: name a new file in a folder that exists. Nothing is overwritten."
        )
    try:
        "".encode(encoding or "utf-8")
    except (LookupError, ValueError) as error:
        raise InputError(
            f"--encoding: '{encoding}' is not known. Give one such as cp1251."
        ) from error
    if decimal not in (None, ".", ","):
        raise InputError('--decimal: give "." or ",".')
    from fedsim.experiments.runs.trust import Consent
    from fedsim.experiments.serving.new_inputs import InputReader
    from fedsim.experiments.serving.predict import predictions
    from fedsim.experiments.serving.predictor import Predictor

    predictor = Predictor.of(folder, module, client, Consent(trust_code, accept_changes))
    mark = cast(DecimalMark | None, decimal)
    reader = InputReader(predictor.spec, predictor.tokenizer, encoding, mark, sheet, column)
    rows = predictions(predictor, reader.read(inputs))
    if out is None:
        sys.stdout.write(to_csv(rows))
    else:
        write_atomically(out, to_csv(rows))
        print(f"Wrote {len(rows):,} predictions to {out}.")


def export(
    folder: Run,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder.")] = Path("exported"),
    onnx: Annotated[bool, typer.Option("--onnx", help="Also write model.onnx.")] = False,
    client: Client = None,
    module: Module = None,
    trust_code: TrustCode = False,
    accept_changes: AcceptChanges = False,
) -> None:
    """Write a run's model with its preprocessing, for use without fedsim."""
    require_empty(out)
    from fedsim.experiments.runs.trust import Consent
    from fedsim.experiments.serving.export import export
    from fedsim.experiments.serving.onnx_model import import_runtime
    from fedsim.experiments.serving.predictor import Predictor

    if onnx:
        import_runtime()  # before the long work
    export(Predictor.of(folder, module, client, Consent(trust_code, accept_changes)), out, onnx)
    print(f"Wrote {out}. Its predict.py needs no fedsim, and shows how to call model.pt2.")
