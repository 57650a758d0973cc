"""IDX files, in which MNIST and its kin come, plain or gzipped."""

import gzip
import math
import os
import re
import struct
import tempfile
import zlib
from pathlib import Path

import numpy as np

from samestep.errors import InputError
from samestep.storage.files import writing

MAX_BYTES = 16 << 30
_IMAGES = re.compile(r"(.*)images([-._]idx)[34](.*ubyte.*)", re.IGNORECASE)
_HELD_OUT = ("t10k", "test", "val")


class Idx:
    """An array of bytes that is read a row at a time from an unpacked temporary copy."""

    def __init__(self, path: Path) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (lives as long as this)
        try:
            with path.open("rb") as raw:
                stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
                zeros, kind, rank = struct.unpack(">HBB", stream.read(4))
                if zeros or kind != 8 or not rank:
                    raise InputError(f"{path} is not an IDX file of unsigned bytes.")
                self.shape: tuple[int, ...] = struct.unpack(f">{rank}I", stream.read(4 * rank))
                left, self.checksum = math.prod(self.shape), 0
                if not 0 < left <= MAX_BYTES:
                    limit = f"{MAX_BYTES >> 30} GiB"
                    raise InputError(f"{path} declares {left:,} bytes; use between 1 and {limit}.")
                while left:
                    if not (block := stream.read(min(left, 1 << 20))):
                        raise EOFError("it ends too soon")
                    with writing(Path(tempfile.gettempdir())):
                        self._file.write(block)
                    left, self.checksum = left - len(block), zlib.crc32(block, self.checksum)
        except (OSError, EOFError, struct.error, zlib.error) as error:
            raise InputError(f"Cannot read {path}: {error}. Download it again.") from None

    def rows(self, start: int, count: int) -> np.ndarray:
        size = math.prod(self.shape[1:])
        data = os.pread(self._file.fileno(), count * size, start * size)
        return np.frombuffer(data, np.uint8).reshape(count, *self.shape[1:])

    def __del__(self) -> None:
        self._file.close()


def find_images(path: Path, *, held_out: bool) -> Path | None:
    """The images file that `path` is, or holds. Of a folder's two, the training or the test one."""
    if not path.is_dir():
        return path if _IMAGES.fullmatch(path.name) else None
    found = [f for f in sorted(path.iterdir()) if f.is_file() and _IMAGES.fullmatch(f.name)]
    found = [file for file in found if not file.name.startswith(".")]
    wanted = [f for f in found if any(word in f.name.lower() for word in _HELD_OUT) == held_out]
    return next(iter(wanted or found), None)


def find_labels(images: Path) -> Path:
    stem = _IMAGES.sub(r"\1labels\g<2>1", images.name).lower()
    for file in sorted(images.parent.iterdir()):
        if file.name.lower().startswith(stem):
            return file
    raise InputError(f"{images} has no labels beside it. Put {stem}-ubyte in the same folder.")
