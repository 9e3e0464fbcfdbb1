"""Fetching a public data set into the user's cache."""

from pathlib import Path

from fedsim.core.errors import InputError

_TIMEOUT_SECONDS = 20


def download(base_url: str, checksums: dict[str, str], folder: Path) -> None:
    """Fetch those of the files, given with their MD5 sums, that `folder` lacks."""
    import pooch

    fetch = pooch.HTTPDownloader(progressbar=True, chunk_size=2**16, timeout=_TIMEOUT_SECONDS)
    for name, checksum in checksums.items():
        if (folder / name).exists():  # pooch would overwrite a file that the user put there
            continue
        try:
            pooch.retrieve(base_url + name, f"md5:{checksum}", name, folder, downloader=fetch)
            (folder / name).chmod(folder.stat().st_mode & 0o666)  # pooch leaves it private
        except (OSError, ValueError) as error:
            cause = error if isinstance(error, OSError) else "it lacks the published checksum"
            raise InputError(
                f"data.name: could not download {base_url}{name} ({cause}). Get "
                f"{', '.join(checksums)} on another machine and put them in {folder}, or set "
                "data.path to the folder that holds them."
            ) from error
