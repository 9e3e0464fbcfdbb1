"""What cannot work on some operating system."""

import platform

from fedsim.core.errors import InputError


def is_windows() -> bool:
    return platform.system() == "Windows"


def require_posix(what: str) -> None:
    """For what needs process groups, signals and a shell."""
    if is_windows():
        raise InputError(f"{what} does not work on Windows. Run it under WSL 2, or in Docker.")
