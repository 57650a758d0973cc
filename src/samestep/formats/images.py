"""Open a data set of pictures: a folder, a zip or IDX files. `pictures` decodes each one."""

import contextlib
import dataclasses
import hashlib
import weakref
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from samestep.cluster import workers
from samestep.data.sources import aligned, in_parallel
from samestep.errors import InputError
from samestep.formats import folders, idx, pictures
from samestep.formats.folders import File
from samestep.formats.image_cache import ImageCache

_LARGEST_DEFAULT_SIZE = 224
_SAMPLED = 32
_SYSTEM_FILES = ("thumbs.db", "desktop.ini")
_SUFFIXES = (".jpg", ".jpeg", ".png", ".gif", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".avif")


@dataclass(frozen=True)
class Images:
    """Rows for the Trainer: `(pixels, label)`, or `pixels` where there are no classes."""

    read: Callable[[int], np.ndarray]
    name: Callable[[int], str]
    rows: np.ndarray  # For each row, the number to pass to `read` and `name`.
    labels: np.ndarray | None
    classes: list[str]
    size: int
    channels: int
    checksum: str
    skipped: list[str] = dataclasses.field(default_factory=list)  # "name: cause"
    contents: np.ndarray | None = None  # For each row, a hash of its file.
    rescaled: list[str] = dataclasses.field(default_factory=list)  # See `pictures.Decoded`.

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> np.ndarray | tuple[np.ndarray, np.int32]:
        pixels = self.pixels(index)
        return pixels if self.labels is None else (pixels, self.labels[index])

    def rows_at(self, indices: np.ndarray) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        rows = self.rows[indices].tolist()
        pixels = aligned((len(rows), self.size, self.size, self.channels), np.uint8)
        missing = (
            self.read.fill(pixels, rows) if isinstance(self.read, ImageCache) else range(len(rows))
        )
        in_parallel(lambda i: np.copyto(pixels[i], self.read(rows[i])), missing)
        return pixels if self.labels is None else (pixels, self.labels[indices])

    def pixels(self, index: int) -> np.ndarray:
        return self.read(int(self.rows[index]))

    def name_of(self, index: int) -> str:
        return self.name(int(self.rows[index]))

    def subset(self, indices: np.ndarray) -> "Images":
        labels, contents = (None if a is None else a[indices] for a in (self.labels, self.contents))
        return dataclasses.replace(self, rows=self.rows[indices], labels=labels, contents=contents)

    def fingerprint(self) -> str:
        labels = b"" if self.labels is None else self.labels.tobytes()
        return hashlib.sha256(self.checksum.encode() + self.rows.tobytes() + labels).hexdigest()[
            :16
        ]


def open_images(
    path: Path,
    *,
    size: int | None = None,
    channels: int | None = None,
    labelled: bool = True,
    held_out: bool = False,
    encoding: str | None = None,
    guess_range: bool = True,
) -> Images:
    """Test every picture, so that no unreadable one turns up in the middle of training.

    A JPEG is decoded in full only when its row is first read.

    Without a `size`, it is the usual short side of the pictures, up to 224. In a folder of IDX
    files, `held_out` picks the test files. `encoding` is that of file names that are not UTF-8.
    For `guess_range`, see `pictures.read`.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a folder or zip of pictures, or IDX files.")
    if images := idx.find_images(path, held_out=held_out):
        return _from_idx(images, size, channels, labelled)
    return _from_files(path, size, channels or 3, labelled, encoding, guess_range)


def open_picture(
    path: Path, *, size: int, channels: int, guess_range: bool = True
) -> pictures.Decoded:
    try:
        file = File(path.parts, path.stat().st_size, lambda: path.open("rb"))
        pixels, rescaled = _decode(file, guess_range)
        return pictures.Decoded(pictures.fit(pixels, size, channels), rescaled)
    except (OSError, InputError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(
            f"Cannot use {path}: {cause}. Give a picture such as a JPEG or PNG."
        ) from None


def _from_idx(path: Path, size: int | None, channels: int | None, labelled: bool) -> Images:
    images = idx.Idx(path)
    count, *shape = (*images.shape, 1)[:4]
    if len(shape) != 3 or shape[2] not in (1, 3):
        raise InputError(f"{path} holds an array of shape {images.shape}, not pictures.")
    labels, classes = None, []
    if labelled:
        file = idx.Idx(labels_path := idx.find_labels(path))
        if file.shape != (count,):
            raise InputError(
                f"{path} has {count} pictures but {labels_path} has labels of shape {file.shape}. "
                "Use files of the same set."
            )
        values, inverse = np.unique(file.rows(0, count), return_inverse=True)
        labels, classes = inverse.astype(np.int32), [str(value) for value in values]
    side, depth = size or min(shape[:2]), channels or shape[2]

    def load(row: int) -> np.ndarray:
        return pictures.fit(images.rows(row, 1).reshape(shape), side, depth)

    read = load if shape == [side, side, depth] else ImageCache(load, count, (side, side, depth))
    rows, checksum = np.arange(count), str(images.checksum)
    return Images(
        read, lambda row: f"{path.name}:{row}", rows, labels, classes, side, depth, checksum
    )


def _from_files(
    path: Path,
    size: int | None,
    channels: int,
    labelled: bool,
    encoding: str | None,
    guess_range: bool,
) -> Images:
    archive = contextlib.ExitStack()
    files = [
        f
        for f in folders.list_files(path, archive, encoding)
        if f.parts[-1].lower() not in _SYSTEM_FILES
    ]
    depth, skipped = 0, []
    if labelled:
        depth = folders.class_depth([file for file in files if _named_as_picture(file)] or files)
        folders.refuse_splits(files, depth, path)
        loose = [f for f in files if len(f.parts) < depth + 2 and _named_as_picture(f)]
        skipped = [f"{'/'.join(file.parts)}: not in a class folder" for file in loose]
        files = [file for file in files if len(file.parts) >= depth + 2]
    side = size or _usual_size(files)

    def name(row: int) -> str:
        return "/".join(files[row].parts[depth:])

    def load(row: int) -> np.ndarray:
        try:
            return pictures.fit(_decode(files[row], guess_range).pixels, side, channels)
        except InputError as error:
            raise InputError(f"{name(row)} in {path} has changed and is now {error}.") from None

    cache = ImageCache(load, len(files), (side, side, channels))
    weakref.finalize(cache, archive.close)

    def check(row: int) -> tuple[int | str, bool]:
        """A hash of the file or the reason why it cannot be used, and whether it was rescaled."""
        try:
            data = files[row].read(pictures.MAX_FILE_BYTES)
            later = pictures.is_jpeg(data)  # Other formats have no quicker test than decoding.
            pixels, rescaled = pictures.read(data, guess_range=guess_range, draft=later)
        except InputError as error:
            return str(error), False
        if not later:
            cache.put(row, pictures.fit(pixels, side, channels))
        return int.from_bytes(hashlib.sha256(data).digest()[:7]), rescaled

    checked = _shared_among_workers(check, len(files))
    found = [result for result, _ in checked]
    rows = np.array([row for row, result in enumerate(found) if isinstance(result, int)], int)
    skipped += [
        f"{name(row)}: {result}"
        for row, result in enumerate(found)
        if isinstance(result, str) and (labelled or _named_as_picture(files[row]))
    ]
    if not len(rows):
        layout = " Lay it out as cat/1.jpg, dog/2.jpg, ..." if labelled else ""
        example = f" (left out: {skipped[0]})" if skipped else ""
        where = " in class folders" if labelled else ""
        raise InputError(f"{path} has no readable pictures{where}{example}.{layout}")

    labels, classes = None, []
    if labelled:
        names, inverse = np.unique([files[row].parts[depth] for row in rows], return_inverse=True)
        labels, classes = inverse.astype(np.int32), names.tolist()
    contents = np.array([found[row] for row in rows])
    # A worker has hashed only its share of the files. So that workers with different copies of
    # the data get different checksums, add every file's size and the contents of a few.
    own = [files[row].size for row in rows], [_checksum(files[row]) for row in _spread(rows)]
    checksum = hashlib.sha256(contents.tobytes() + repr(own).encode()).hexdigest()
    rescaled = [name(row) for row in rows if checked[row][1]]
    return Images(
        cache, name, rows, labels, classes, side, channels, checksum, skipped, contents, rescaled
    )


def _shared_among_workers(function: Callable[[int], Any], count: int) -> list[Any]:
    """Call `function` with each file's number. The workers share the calls and the results."""
    members = workers.current()
    shares = members.gather(
        [count, in_parallel(function, range(members.rank, count, members.count))]
    )
    for rank, (files, _) in enumerate(shares):
        if files != shares[0][0]:
            raise InputError(
                f"{members.name(rank)} has {files} files but the chief has {shares[0][0]}. Give "
                "every worker the same data."
            )
    return [shares[row % members.count][1][row // members.count] for row in range(count)]


def _usual_size(files: Sequence[File]) -> int:
    sides = []
    for row in _spread(np.arange(len(files))):
        with contextlib.suppress(InputError):
            sides.append(min(_decode(files[row]).pixels.shape[:2]))
    return int(np.clip(np.median(sides or [0]), 8, _LARGEST_DEFAULT_SIZE))


def _spread(rows: np.ndarray) -> np.ndarray:
    return rows[:: 1 + len(rows) // _SAMPLED]


def _decode(file: File, guess_range: bool = True) -> pictures.Decoded:
    return pictures.read(file.read(pictures.MAX_FILE_BYTES), guess_range=guess_range)


def _checksum(file: File) -> int | None:
    with contextlib.suppress(InputError):
        return zlib.crc32(file.read(pictures.MAX_FILE_BYTES))
    return None


def _named_as_picture(file: File) -> bool:
    return file.parts[-1].lower().endswith(_SUFFIXES)
