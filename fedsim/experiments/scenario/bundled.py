"""The scenarios that ship with fedsim."""

from importlib import resources
from pathlib import Path

DEFAULT = "demo"


def bundled_scenarios() -> dict[str, Path]:
    folder = Path(str(resources.files("fedsim.scenarios")))
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def headline(path: Path) -> str:
    """A scenario's first line, a comment that says what it is."""
    return path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
