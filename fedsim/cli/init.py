"""`fedsim init`."""

import shlex
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from fedsim.core.errors import InputError
from fedsim.core.storage.atomic import write_atomically

_BUILT_IN = {
    "model": 'name = "mlp"  # or linear, lenet, cnn, resnet, "file.py:function"\nhidden = [64]',
    "strategy": 'name = "fedavg"  # or fedprox, scaffold, fedadmm-insa, isgd, "file.py:Class"',
}
_OWN = {
    "model": 'name = "model.py:build"\nhidden = 64  # passed to the function',
    "strategy": 'name = "strategy.py:MyMethod"\nmu = 0.01  # a field of the class',
}


def init(
    path: Annotated[
        Path, typer.Argument(help="A new .toml file, or a folder for scenario.toml.")
    ] = Path(),
    model: Annotated[bool, typer.Option("--model", help="Also write model.py.")] = False,
    strategy: Annotated[bool, typer.Option("--strategy", help="Also write strategy.py.")] = False,
) -> None:
    """Write a commented scenario to start from."""
    scenario = path if path.suffix == ".toml" else path / "scenario.toml"
    wanted = [part for part, asked in (("model", model), ("strategy", strategy)) if asked]
    sections = _BUILT_IN | {part: _OWN[part] for part in wanted}
    files = {scenario: _starter("scenario").format(**sections)}
    files |= {scenario.with_name(f"{part}.py"): _starter(part) for part in wanted}
    if taken := [file for file in files if file.exists()]:
        raise InputError(f"{taken[0]} exists, and nothing is overwritten. Name another folder.")
    try:
        scenario.parent.mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            write_atomically(file, text)
    except OSError as error:
        raise InputError(
            f"Cannot write to {scenario.parent}: {error.strerror}. Name another folder."
        ) from error
    print(f"Wrote {', '.join(map(str, files))}. Next: fedsim run {shlex.quote(str(scenario))}")


def _starter(name: str) -> str:
    return (resources.files("fedsim.cli") / "starters" / f"{name}.txt").read_text("utf-8")
