"""Fetching a public data set into the user's cache."""

import hashlib
import os
import urllib.request
from http.client import HTTPException
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TransferSpeedColumn

from fedsim.core.errors import InputError
from fedsim.core.storage.atomic import atomic_file

_TIMEOUT_SECONDS = 20


def cache_folder(name: str) -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("FEDSIM_CACHE") or Path(root) / "fedsim") / name


def download(base_url: str, checksums: dict[str, str], folder: Path) -> None:
    """Fetch those of the files, given with their MD5 sums, that `folder` lacks."""
    for name, checksum in checksums.items():
        if (folder / name).exists():
            continue
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _fetch(base_url + name, checksum, folder / name)
        except (OSError, HTTPException) as error:
            raise InputError(
                f"data.name: could not download {base_url}{name} ({error}). Get "
                f"{', '.join(checksums)} on another machine and put them in {folder}, or set "
                "data.path to the folder that holds them."
            ) from error


def _fetch(url: str, checksum: str, target: Path) -> None:
    columns = TextColumn(target.name), BarColumn(), DownloadColumn(), TransferSpeedColumn()
    digest = hashlib.md5(usedforsecurity=False)
    with (
        urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
        Progress(*columns, console=Console(stderr=True)) as progress,
        atomic_file(target) as file,
    ):
        bar = progress.add_task("", total=response.length)
        while block := response.read(2**16):
            file.write(block)
            digest.update(block)
            progress.advance(bar, len(block))
        if digest.hexdigest() != checksum:
            raise OSError("what arrived does not have the published checksum")
