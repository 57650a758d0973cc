"""Taking back what a script wrote, so that it can start again from its first line.

Python reports each change to an audit hook before it happens, so nothing needs to be patched.
"""

import contextlib
import functools
import itertools
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from samestep.overlay.python_files import plain_path

_WRITES = os.O_WRONLY | os.O_RDWR
_EVENTS = frozenset({"open", "os.mkdir", "os.remove", "os.rmdir", "os.rename"})
_LARGEST_FILE, _MOST_BYTES, _MOST_CHANGES = 2**20, 2**25, 10_000  # What is held in memory.


class Changes:
    def __init__(self, run_folder: object) -> None:
        home = Path.home()
        caches = [home / ".cache", home / "tensorflow_datasets", home / ".keras"]
        caches += map(Path, filter(None, [os.environ.get("KERAS_HOME"), str(run_folder or "")]))
        self._temporary = tempfile.gettempdir()
        ours = os.path.join(self._temporary, "samestep-")
        self._left_alone = ("/dev/", "/proc/", ours, *(f"{one}{os.sep}" for one in caches))
        self._steps: list[Callable[[], object]] = []
        self._seen: set[str] = set()
        self._bytes, self._is_watching = 0, True
        self._numbers = itertools.count(2)
        self.kept_in: Path | None = None

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in _EVENTS and self._is_watching:
                with contextlib.suppress(OSError, TypeError, ValueError):
                    self._note(event, *arguments)

        sys.addaudithook(hook)

    def _note(self, event: str, path: Any, *rest: Any) -> None:
        if event == "open" and not rest[1] & _WRITES:
            return
        folders = [None] if event == "open" else rest[-2:] if event == "os.rename" else rest[-1:]
        name = _absolute(path, folders[0])
        if name.startswith(self._left_alone) or "__pycache__" in name:
            return
        self._is_watching = len(self._steps) < _MOST_CHANGES
        if event == "open" and rest[1] & os.O_EXCL and os.path.dirname(name) == self._temporary:
            self._seen.add(name)
        elif event == "open":
            self._remember(name, appending=bool(rest[1] & os.O_APPEND))
        elif event == "os.mkdir":
            if not os.path.lexists(name):
                self._steps.append(functools.partial(os.rmdir, name))
        elif os.path.lexists(name):
            gone = _absolute(rest[0], folders[1]) if event == "os.rename" else name
            self._seen.discard(gone)
            self._remember(gone)
            self._seen.discard(gone)
            if event == "os.rename":
                self._steps.append(functools.partial(_move_back, gone, name))
                self._seen.clear()

    def _remember(self, name: str, appending: bool = False) -> None:
        if name in self._seen:
            return
        self._seen.add(name)
        if not os.path.lexists(name):
            self._steps.append(functools.partial(self._put_back, name, None))
        elif stat.S_ISDIR((found := os.lstat(name)).st_mode):
            self._steps.append(functools.partial(os.mkdir, name))
            self._seen.discard(name)
        elif stat.S_ISREG(found.st_mode):
            if found.st_size <= min(_LARGEST_FILE, _MOST_BYTES - self._bytes):
                self._bytes += found.st_size
                self._steps.append(functools.partial(self._put_back, name, Path(name).read_bytes()))
            elif appending:
                self._steps.append(functools.partial(self._cut, name, found.st_size))

    def _place_for(self, name: str) -> Path:
        self.kept_in = self.kept_in or Path(tempfile.mkdtemp(prefix="samestep-first-try-"))
        place = self.kept_in / os.path.basename(name)
        return place.with_name(f"{next(self._numbers)}-{place.name}") if place.exists() else place

    def _put_back(self, name: str, content: bytes | None) -> None:
        if os.path.isfile(name):
            if content is None:
                shutil.move(name, self._place_for(name))
            else:
                shutil.copyfile(name, self._place_for(name))
        if content is not None:
            Path(name).write_bytes(content)

    def _cut(self, name: str, size: int) -> None:
        if os.path.getsize(name) > size:
            with open(name, "rb") as whole, self._place_for(name).open("wb") as tail:
                whole.seek(size)
                shutil.copyfileobj(whole, tail)
            os.truncate(name, size)

    def undo(self) -> None:
        """Nothing is deleted: what the script wrote is then in the folder `kept_in`."""
        self._is_watching = False
        for step in reversed(self._steps):
            with contextlib.suppress(OSError):
                step()


def _absolute(path: Any, folder: int | None) -> str:
    return os.path.abspath(os.fsdecode(plain_path(path, None if folder == -1 else folder)))


def _move_back(now: str, before: str) -> None:
    if not os.path.lexists(before):
        os.rename(now, before)
