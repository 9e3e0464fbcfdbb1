"""Noticing that a file which a scenario names has changed. The data has a checksum of its own."""

import zlib
from pathlib import Path
from typing import Any

from fedsim import user_code
from fedsim.fleet.portable import with_imports
from fedsim.options import dotted


def file_checksums(document: dict[str, Any]) -> dict[str, str]:
    """By the key that names the file. A Python file counts with those that it imports."""
    checksums = {}
    for key, value in dotted(document).items():
        if isinstance(value, str) and not key.startswith("data."):
            file = Path(value.rpartition(":")[0] if user_code.is_reference(value) else value)
            if file.is_absolute() and file.is_file():
                files = with_imports(file, file.parent, set()) if file.suffix == ".py" else [file]
                checksums[key] = f"{zlib.crc32(b''.join(map(Path.read_bytes, files))):08x}"
    return checksums


def changed_files(manifest: dict[str, Any], document: dict[str, Any]) -> list[str]:
    stored, values = manifest.get("file_checksums", {}), dotted(document)
    return [
        values[key] for key, now in file_checksums(document).items() if stored.get(key, now) != now
    ]
