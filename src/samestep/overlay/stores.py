"""Where files really are: on a disk, or behind a URL.

The overlay knows each file by one absolute name. That of gs://bucket/a is /gs:/bucket/a.
"""

import os
import shutil
from typing import Protocol


class Store(Protocol):
    def mode(self, path: str) -> int:
        """As in `os.lstat`, or 0 if there is nothing."""

    def names(self, path: str) -> list[str]: ...

    def fetch(self, path: str, local: str) -> None: ...

    def put(self, local: str, path: str) -> None: ...

    def remove(self, path: str) -> None:
        """A file, or an empty folder."""


class Disk:
    def mode(self, path: str) -> int:
        try:
            return os.lstat(path).st_mode
        except (OSError, ValueError):
            return 0

    def names(self, path: str) -> list[str]:
        return os.listdir(path)

    def fetch(self, path: str, local: str) -> None:
        shutil.copy2(path, local, follow_symlinks=False)

    def put(self, local: str, path: str) -> None:
        shutil.move(local, path)

    def remove(self, path: str) -> None:
        os.rmdir(path) if os.path.isdir(path) and not os.path.islink(path) else os.remove(path)


DISK = Disk()
by_scheme: dict[str, Store] = {}  # Filled by the library through which a script names a URL.


def name_of_url(url: str) -> str:
    return os.path.normpath("/" + url)


def scheme_of(name: str) -> str:
    """Empty for a file on a disk."""
    first = name[1:].partition("/")[0]
    return first[:-1] if first.endswith(":") else ""


def locate(name: str) -> tuple[Store, str]:
    """The store, and the file's path or URL in it."""
    if (scheme := scheme_of(name)) in by_scheme:
        return by_scheme[scheme], f"{scheme}://{name[len(scheme) + 3 :]}"
    return DISK, name


def mode(name: str) -> int:
    store, path = locate(name)
    return store.mode(path)
