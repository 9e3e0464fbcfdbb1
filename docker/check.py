"""Fails an image's build unless compiled kernels train, and the trimmed libraries import.

It also writes the bytecode of the modules that every start needs, since a container is read-only
and would compile them each time. Bytecode for all modules would be a tenth of the image.
"""

import ast
import pkgutil
import subprocess
import sys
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


def import_everything(package: Path) -> None:
    modules = {module for file in package.rglob("*.py") for module in imported_modules(file)}
    for module in sorted(modules):
        try:
            import_module(module)
        except ModuleNotFoundError as error:
            # A whole package is absent by choice, as an extra is. tests/images checks the choice.
            if "." in error.name:
                raise


def main() -> None:
    # A dry run trains with the kernels, and compares them with plain PyTorch.
    trial = "run", "demo", "--dry-run", "--set=runtime.backend=compiled"
    subprocess.run([sys.executable, "-m", "fedsim", *trial], check=True, cwd="/")
    package = Path(find_spec("fedsim").origin).parent
    for module in pkgutil.iter_modules([package / "deploy"], "fedsim.deploy."):
        import_module(module.name)
    sys.dont_write_bytecode = True
    import_everything(package)


if __name__ == "__main__":
    main()
