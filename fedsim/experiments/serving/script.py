"""An export's `predict.py`, with fedsim's own reader beside it as a library.

A reader written for the script would sooner or later read some file otherwise than training did.
"""

import re
import zipfile
from importlib.metadata import requires
from pathlib import Path

from fedsim.data.spec import DataSpec

_SOURCE = Path(__file__).parents[2]
# Under a name of its own, the library does not clash with a fedsim of another version.
_LIBRARY = "fedsim_reader"
_IMPORT = re.compile(r"(?m)^( *from )fedsim\.([\w.]+) import (\w*)")
_ALWAYS_NEEDED = ("chardet", "numpy", "pillow", "psutil", "pydantic", "regex", "torch")
_FOR_TABLES, _FOR_IMAGES = ("openpyxl", "pyarrow"), ("imagecodecs", "tifffile")


def write_script(folder: Path, spec: DataSpec) -> None:
    script = Path(__file__).with_name("standalone.py")
    (folder / "predict.py").write_text(_renamed(script), encoding="utf-8")
    modules = sorted(file.relative_to(_SOURCE) for file in _imported_by(script, set()))
    with zipfile.ZipFile(folder / "reader.zip", "w", zipfile.ZIP_DEFLATED) as library:
        for package in sorted({package for module in modules for package in module.parents}):
            library.writestr(Path(_LIBRARY, package, "__init__.py").as_posix(), "")
        for module in modules:
            library.writestr(Path(_LIBRARY, module).as_posix(), _renamed(_SOURCE / module))
    (folder / "requirements.txt").write_text("\n".join(_requirements(spec)) + "\n")


def _renamed(file: Path) -> str:
    return _IMPORT.sub(rf"\1{_LIBRARY}.\2 import \3", file.read_text("utf-8"))


def _imported_by(file: Path, found: set[Path]) -> set[Path]:
    """Add to `found` the modules of fedsim that this one needs, at first or second hand."""
    for _, source, name in _IMPORT.findall(file.read_text("utf-8")):
        path = _SOURCE.joinpath(*source.split("."))
        module = (path / name if path.is_dir() else path).with_suffix(".py")
        if module not in found:
            found.add(module)
            _imported_by(module, found)
    return found


def _requirements(spec: DataSpec) -> list[str]:
    needed = {*_ALWAYS_NEEDED, *(_FOR_IMAGES if spec.kind == "image" else _FOR_TABLES)}
    needed |= {"transformers"} if spec.text_length else set()
    stated = (line.partition(";")[0] for line in requires("fedsim-lab") or [])
    versions = {re.split(r"[<>=]", line)[0]: line for line in stated}
    return [versions.get(package, package) for package in sorted(needed)]
