"""Checkpoints: one `.npz` file each, written and read a tensor at a time, without pickle.

The entry `index` is JSON: the state, with `{"array": n}` where the entry `n` belongs. The zip
format's checksums show damage. A frozen weight is `{"frozen": digest}`, and is stored once for the
whole run, as `frozen/DIGEST.npy`.
"""

import contextlib
import hashlib
import json
import re
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from samestep.errors import InputError, SamestepWarning
from samestep.runtime.deferred import Deferred
from samestep.storage import files

Snapshot = dict[str, Any]  # A nest of plain values, NumPy arrays and deferred arrays.

FORMAT = 2
KEPT = 3

_LEAST_FROZEN_BYTES = (
    1 << 15
)  # Batch norm's statistics are not trainable, but change, and are less.
DAMAGE = (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile)


class Checkpoints:
    def __init__(
        self, root: Path, fetch: Callable[[], None] = lambda: None, part: str = ""
    ) -> None:
        """`fetch` is called before the folder is read, to download it if it is remote.

        A script has a `part`, a folder below `root`, for each of its jobs.
        """
        self._root, self._folder, self._fetch = root, root / part, fetch
        self.newest_step = 0  # Of the checkpoint that `newest` has returned.

    def steps(self) -> list[int]:
        self._fetch()
        names = (path.name for path in self._folder.glob("*.npz"))
        return sorted(int(m[1]) for name in names if (m := re.fullmatch(r"step-(\d+)\.npz", name)))

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step:09d}.npz"

    def write(self, step: int, snapshot: Snapshot) -> None:
        """If there is an older checkpoint to fall back on, only `settle` waits for the disk."""
        steps = self.steps()
        has_fallback = step not in steps and any(older < step for older in steps)
        with (
            files.atomically(self.path(step), wait_for_disk=not has_fallback) as partial,
            zipfile.ZipFile(partial, "w") as archive,
        ):

            def add(name: str, array: np.ndarray) -> None:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    _write_array(entry, array)

            def store(value: Any) -> Any:
                if isinstance(value, np.generic):
                    return value.item()
                array = value.read() if isinstance(value, Deferred) else value
                place = self._as_frozen(value, array) or {"array": len(archive.filelist)}
                if "array" in place:
                    add(str(place["array"]), array)
                return place | ({"dtype": array.dtype.name} if _is_foreign(array) else {})

            index = json.dumps({**snapshot, "format": FORMAT}, default=store)
            add("index", np.frombuffer(index.encode(), np.uint8))

    def settle(self, step: int) -> None:
        """Wait until a checkpoint is on the disk, and only then delete what it replaces."""
        with files.writing(self.path(step)):
            files.sync(self.path(step), self._folder)
            steps = self.steps()
            # Any that is later than this one was passed over as damaged.
            for old in [s for s in steps if s > step] + [s for s in steps if s <= step][:-KEPT]:
                self.path(old).unlink()
            if unused := set(self._root.glob("frozen/*.npy")):
                for path in self._root.rglob("step-*.npz"):
                    unused -= self._frozen_files_of(path)
            for path in unused:
                path.unlink()

    def open(self, step: int, *, keep_open: bool = True) -> Snapshot:
        """The state, with deferred arrays. Each is read once now, so that damage shows now.

        With `keep_open`, the arrays can be read even after the file has been replaced.
        """
        kept = zipfile.ZipFile(self.path(step)) if keep_open else None

        def opened() -> contextlib.AbstractContextManager[zipfile.ZipFile]:
            return contextlib.nullcontext(kept) if kept else zipfile.ZipFile(self.path(step))

        def read(place: dict[str, Any]) -> np.ndarray:
            if "array" in place:
                with opened() as archive:
                    array = _read_array(archive.open(f"{place['array']}.npy"))
            else:
                path = self._frozen_file(place["frozen"])
                array = _read_array(path.open("rb"))
            array = array.view(place["dtype"]) if "dtype" in place else array
            if "frozen" in place and _digest(array) != place["frozen"]:
                raise ValueError(f"frozen/{path.stem} has changed")
            return array

        def deferred(place: dict[str, Any]) -> Any:
            if not _is_place(place):
                return place
            array = read(place)
            return Deferred(array.shape, array.dtype.name, lambda: read(place), "frozen" in place)

        with opened() as archive:
            index = _index(archive)
        if (found := json.loads(index)["format"]) > FORMAT:
            raise InputError(f"{self.path(step)} has format {found}. Upgrade samestep to open it.")
        snapshot: Snapshot = json.loads(index, object_hook=deferred)
        return snapshot

    def newest(self) -> Snapshot | None:
        """The newest checkpoint that is whole, if there is any checkpoint."""
        damaged = []
        for step in reversed(self.steps()):
            try:
                snapshot = self.open(step)
            except InputError:
                raise
            except DAMAGE as error:
                damaged.append(f"{self.path(step)} is damaged ({str(error).split('. ')[0]})")
                continue
            self.newest_step = step
            for problem in damaged:
                message = f"{problem}; resuming from {self.path(step).name}."
                warnings.warn(message, SamestepWarning, stacklevel=2)
            return snapshot
        if damaged:
            raise InputError(
                f"No checkpoint can be read: {'; '.join(damaged)}. Restore one from a backup, or "
                "use another run folder to start again."
            )
        return None

    def _frozen_file(self, digest: str) -> Path:
        if not re.fullmatch(r"[0-9a-f]{64}", str(digest)):
            raise ValueError(f"{digest!r} is not a digest")
        return self._root / "frozen" / f"{digest}.npy"

    def _as_frozen(self, value: Deferred | np.ndarray, array: np.ndarray) -> dict[str, Any] | None:
        """A plain array, such as one of EarlyStopping's best weights, may equal a frozen one."""
        is_variable = isinstance(value, Deferred)
        may_be = value.frozen if isinstance(value, Deferred) else (self._root / "frozen").exists()
        if not may_be or array.nbytes < _LEAST_FROZEN_BYTES:
            return None
        path = self._frozen_file(_digest(array))
        if is_variable and not path.exists():
            with files.atomically(path) as partial, partial.open("wb") as file:
                _write_array(file, array)
        return {"frozen": path.stem} if path.exists() else None

    def _frozen_files_of(self, checkpoint: Path) -> set[Path]:
        with contextlib.suppress(*DAMAGE), zipfile.ZipFile(checkpoint) as archive:
            digests = re.findall(r'"frozen": "(\w+)"', _index(archive))
            return set(map(self._frozen_file, digests))
        return set()


def _is_place(value: dict[str, Any]) -> bool:
    names = value.keys() - {"dtype"}
    return names == {"array"} or (names == {"frozen"} and isinstance(value["frozen"], str))


def _is_foreign(array: np.ndarray) -> bool:
    """NumPy's file format has no name for bfloat16 and its kin, so they are stored as bytes."""
    return array.dtype.isbuiltin == 2


def _write_array(file: Any, array: np.ndarray) -> None:
    stored = array.view(f"V{array.itemsize}") if _is_foreign(array) else array
    np.lib.format.write_array(file, stored, allow_pickle=False)


def _read_array(file: Any) -> np.ndarray:
    with file:
        return np.lib.format.read_array(file, allow_pickle=False)


def _index(archive: zipfile.ZipFile) -> str:
    return _read_array(archive.open("index.npy")).tobytes().decode()


def _digest(array: np.ndarray) -> str:
    hashed = hashlib.sha256(f"{array.dtype.name}{array.shape}".encode())
    hashed.update(array.reshape(-1).view(np.uint8).data)
    return hashed.hexdigest()
