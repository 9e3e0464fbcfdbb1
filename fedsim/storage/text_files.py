"""Reading text files as editors and spreadsheets on any system save them."""

import codecs
import gzip
import io
import os
import unicodedata
import zlib
from pathlib import Path

from fedsim.errors import InputError
from fedsim.limits import memory

_BLOCK_BYTES = 2**24
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_bytes(path: Path, most: int | None = None) -> bytes:
    """A file's content, decompressed if it is gzipped; at most half the memory, or `most` bytes."""
    most, content = most or memory() // 2, io.BytesIO()
    try:
        with path.open("rb") as file:
            is_zipped = file.peek(2).startswith(b"\x1f\x8b")
            source = gzip.GzipFile(fileobj=file) if is_zipped else file
            size = os.fstat(file.fileno()).st_size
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


def read_text(path: Path, most: int | None = None) -> str:
    """A file's text with plain line ends, from UTF-8, UTF-16, UTF-32 or Windows-1252."""
    content = read_bytes(path, most)
    marked = [encoding for mark, encoding in _BYTE_ORDER_MARKS if content.startswith(mark)]
    for encoding in marked[:1] or ["utf-8", "cp1252"]:
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            # Old DOS programs end a file with Ctrl-Z.
            return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
    raise InputError(f"{path} is not a text file that can be read. Save it as UTF-8 text.")


def fold(text: str) -> str:
    """`text` without the differences of case, spacing and accents' encoding that typing makes."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())
