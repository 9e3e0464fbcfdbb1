"""Reading text files as editors and spreadsheets on any system save them."""

import codecs
import gzip
import io
import logging
import os
import unicodedata
import zlib
from pathlib import Path
from typing import TYPE_CHECKING

from fedsim.core.errors import InputError
from fedsim.core.limits import memory

if TYPE_CHECKING:
    import chardet

logger = logging.getLogger(__name__)

_BLOCK_BYTES = 2**24
# A few words are too little to tell one single-byte encoding from another, so only one is offered.
_DETECTED = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_END_OF_FILE = b"\x1a"  # as old DOS programs mark it
_SAVE_AS_UTF8 = "save it as UTF-8"


def read_bytes(path: Path, most: int | None = None) -> bytes:
    """A file's content, decompressed if it is gzipped; at most half the memory, or `most` bytes."""
    most, content = most or memory() // 2, io.BytesIO()
    try:
        with path.open("rb") as file:
            is_zipped = file.peek(2).startswith(b"\x1f\x8b")
            size = os.fstat(file.fileno()).st_size
            if 0 < size <= most and not is_zipped:
                with path.open("rb", buffering=0) as whole:  # in one piece, with no copy
                    return whole.readall()
            source = gzip.GzipFile(fileobj=file) if is_zipped else file
            while max(size, content.tell()) <= most and (block := source.read(_BLOCK_BYTES)):
                content.write(block)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged ({error}). Get a fresh copy.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if max(size, content.tell()) > most:
        raise InputError(
            f"{path} holds more than {most / 2**20:,.0f} MB, the most for such a file on this "
            "machine. Check that it is the right file, or use a part of it."
        )
    return content.getvalue()


def read_text(
    path: Path, most: int | None = None, encoding: str | None = None, key: str | None = None
) -> str:
    """A file's text with plain line ends. `key` is the option, if any, that sets `encoding`."""
    return read_utf8(path, most, encoding, key).decode()


def read_utf8(
    path: Path, most: int | None = None, encoding: str | None = None, key: str | None = None
) -> bytes:
    """Like `read_text`, but return UTF-8 bytes, which hold a large table in less memory."""
    content = read_bytes(path, most)
    remedy = f"set {key} to its encoding, or {_SAVE_AS_UTF8}" if key else _SAVE_AS_UTF8
    codec = encoding or _detect_encoding(content, path, remedy)
    try:
        if encoding or codec != "ascii":  # which is UTF-8 already, and may be large
            content = content.decode(codec).encode(errors="replace").removeprefix(codecs.BOM_UTF8)
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {codec.upper()} text ({error}). Check that it is whole, and {remedy}."
        ) from error
    if b"\0" in content:
        raise InputError(f"{path} is not a text file: it holds zero bytes. If it is one, {remedy}.")
    if b"\r" in content:
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return content.removesuffix(_END_OF_FILE)


def is_unicode(path: Path) -> bool:
    """Whether a file is in UTF-8, which plain ASCII is too, or in UTF-16 or UTF-32."""
    return (_detect(read_bytes(path))["encoding"] or "").lower().startswith(("ascii", "utf"))


def _detect(content: bytes) -> "chardet.DetectionDict":
    import chardet

    return chardet.detect(
        content.removesuffix(_END_OF_FILE),
        # The first letter beyond ASCII may come last; without one, the start tells all.
        max_bytes=chardet.DEFAULT_MAX_BYTES if content.isascii() else len(content) + 1,
        include_encodings=_DETECTED,
        no_match_encoding=None,
    )


def _detect_encoding(content: bytes, path: Path, remedy: str) -> str:
    found = _detect(content)
    codec = found["encoding"]
    if codec is None:
        raise InputError(
            f"{path} is not a text file in UTF-8, UTF-16 or Windows-1252: its type is "
            f"{found['mime_type']}. Export a workbook or another binary file as CSV, and unpack "
            f"an archive. If it is text, {remedy}."
        )
    if not codec.lower().startswith(("ascii", "utf-8")):
        logger.warning(
            "%s is not UTF-8, and was read in the encoding %s. If its letters come out wrong, %s.",
            path,
            codec,
            remedy,
        )
    return codec


def fold(text: str) -> str:
    """`text` without the differences of case, spacing and accents' encoding that typing makes."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())
