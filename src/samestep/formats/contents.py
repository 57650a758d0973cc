"""Read the bytes or the text of a user's file, unpacked and within the size limit."""

import gzip
import io
import os
import re
import warnings
import zlib
from pathlib import Path
from typing import IO

import chardet

from samestep.errors import InputError, SamestepWarning

MAX_BYTES = 1 << 30

# With DOS's and old Macs' code pages too, short English texts with a £ are often misread.
_ENCODINGS = chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_ISO


def suffix(path: Path) -> str:
    """The file's extension in lower case. That of news.CSV.gz is ".csv"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        require_size(os.stat(path).st_size, path)
        with open(path, "rb") as file:
            return read_stream(file, path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def read_stream(stream: IO[bytes], name: str | os.PathLike[str]) -> bytes:
    """All of a file or a pipe, unpacked if it is compressed with gzip."""
    data = stream.read(MAX_BYTES + 1)
    require_size(len(data), name)
    if data.startswith(b"\x1f\x8b"):
        try:
            with gzip.open(io.BytesIO(data)) as unpacked:
                data = unpacked.read(MAX_BYTES + 1)
        except (OSError, EOFError, zlib.error):
            raise InputError(f"{name} is not a whole gzip file. Copy or pack it again.") from None
        require_size(len(data), name)
    return data


def require_size(size: int, name: str | os.PathLike[str]) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{name} is over the limit of {MAX_BYTES >> 20} MiB, unpacked. Use a part of it."
        )


def read_text(path: str | os.PathLike[str], encoding: str | None = None) -> str:
    return decode(read_bytes(path), os.fspath(path), encoding)


def decode(data: bytes, name: str, encoding: str | None = None) -> str:
    """The text in `data`, in the user's encoding or the detected one. `name` is for messages."""
    used = (
        encoding
        or (
            chardet.detect(
                data, max_bytes=len(data) + 1, encoding_era=_ENCODINGS, prefer_superset=True
            )
        )["encoding"]
    )
    try:
        text = data.decode(used or "utf-8").removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(used or "utf-8", "replace").count("\n") + 1
        raise InputError(
            f"{name}, line {line}, is not {used or 'UTF-8'} text. If it is a text file, name its "
            'encoding with --encoding, or save it as UTF-8 (in Excel, "CSV UTF-8").'
        ) from None
    if not encoding and used and not used.lower().startswith("utf") and not text.isascii():
        sample = re.search(r"[^\x00-\x7f].{0,24}", text)
        warnings.warn(
            f"{name} is not UTF-8, and was read as {used}: {sample and sample[0]!r}. If that "
            "looks wrong, name its encoding with --encoding.",
            SamestepWarning,
            stacklevel=2,
        )
    return text
