"""The libraries on this process's PYTHONPATH, for workers that were started without it.

Ray's own `py_modules` uploads folders only for a job that fedsim itself begins.
"""

import logging
import os
import sys
import tempfile
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import ray

from fedsim.runtimes.shipping import INSTALLED_EVERYWHERE
from fedsim.runtimes.superlink.portable import Files, write_files

logger = logging.getLogger(__name__)

_MOST_BYTES = 64 * 2**20
_COPY = "fedsim-libraries-"


@dataclass(frozen=True)
class ImportPath:
    folders: list[str]
    files: Files
    """The modules and packages on PYTHONPATH, for machines that do not share this one's disk."""

    @classmethod
    def of_this_process(cls) -> "ImportPath":
        folders, paths, size = list(map(os.path.abspath, sys.path)), dict[str, Path](), 0
        for root in map(Path, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))):
            packages = (init.parent for init in root.glob("*/__init__.py"))
            inner = (
                f for p in packages if p.name not in INSTALLED_EVERYWHERE for f in p.rglob("*")
            )
            for path in chain(root.glob("*.py"), inner):
                if path.is_file() and "__pycache__" not in path.parts:
                    paths.setdefault(path.relative_to(root).as_posix(), path)
                    if (size := size + path.stat().st_size) > _MOST_BYTES:
                        logger.warning(
                            "The libraries on PYTHONPATH take over 64 MB, and are not sent. Every "
                            "machine needs them in the same place."
                        )
                        return cls(folders, {})
        return cls(folders, {name: path.read_bytes() for name, path in paths.items()})

    def install(self) -> None:
        """After the worker's own folders, so that its installed packages come first."""
        sys.path += [folder for folder in self.folders if folder not in sys.path]
        # A worker that serves several tasks has them already.
        if self.files and not any(Path(folder).name.startswith(_COPY) for folder in sys.path):
            # Workers are killed when they are done, so the copy goes where Ray keeps its own.
            node: Any = ray._private.worker._global_node
            session = node.get_session_dir_path()
            sys.path.append(copy := tempfile.mkdtemp(prefix=_COPY, dir=session))
            write_files(Path(copy), self.files)
