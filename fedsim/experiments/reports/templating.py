"""Templates for pages that stand alone, and in which users' text stays text."""

import base64
from pathlib import Path

from jinja2 import ChainableUndefined, ChoiceLoader, Environment, PackageLoader

_PNG = b"\x89PNG\r\n\x1a\n"


def page_environment(*packages: str) -> Environment:
    """With the report's templates, and those of `packages`."""
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(name) for name in (*packages, __package__)]),
        autoescape=True,
        undefined=ChainableUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["embedded"] = _embedded
    return environment


def _embedded(path: Path) -> str:
    """A PNG as a data URL. Any other file of an untrusted folder gives the empty string."""
    content = path.read_bytes() if path.is_file() and not path.is_symlink() else b""
    is_picture = content.startswith(_PNG)
    return f"data:image/png;base64,{base64.b64encode(content).decode()}" if is_picture else ""
