"""Fails an image's build unless the trimmed libraries import, and compiled kernels train.

The bytecode that this leaves is all that the image has. Containers are read-only, and would
otherwise compile PyTorch's modules at each start; bytecode for every module would add much more.
"""

import ast
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path


def imported_modules(file: Path) -> Iterator[str]:
    """Whatever it imports, at its top or within a function."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module


def main() -> None:
    files = Path(find_spec("fedsim").origin).parent.rglob("*.py")
    for module in sorted({module for file in files for module in imported_modules(file)}):
        try:
            import_module(module)
        except ModuleNotFoundError as error:
            # A whole package is absent by choice, as an extra is. tests/images checks the choice.
            if "." in error.name:
                raise
    with tempfile.TemporaryDirectory() as folder:
        run = "run", "demo", "--set=rounds=1", "--set=runtime.backend=compiled"
        subprocess.run([sys.executable, "-m", "fedsim", *run], cwd=folder, check=True)


if __name__ == "__main__":
    main()
