"""Has Python's own file functions, and h5py and SQLite, go through an overlay."""

import builtins
import errno
import functools
import glob
import importlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from samestep.compat import patching
from samestep.compat.patching import Override, Patch
from samestep.overlay import view
from samestep.overlay.view import Overlay

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_INSPECTING = ("stat", "access", "listxattr", "getxattr", "lstat", "readlink")
_ALTERING = ("chmod", "chown", "utime", "truncate", "setxattr")
_ABILITIES = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks)


def install(overlay: Overlay) -> None:
    redirect = _Redirect(overlay)
    replaced = patching.install_under_every_name(map(for_the_script, redirect.patches()))
    for functions in _ABILITIES:
        functions.update([new for old, new in replaced if old in functions])
    # These keep the functions that they found when they were imported.
    closer = vars(vars(tempfile)["_TemporaryFileCloser"])
    for method in filter(None, map(closer.get, ("close", "cleanup"))):
        if method.__defaults__:
            method.__defaults__ = (*method.__defaults__[:-1], os.unlink)
    for name in ("scandir", "lstat"):
        if hasattr(globber := getattr(glob, "_StringGlobber", None), name):
            setattr(globber, name, staticmethod(getattr(os, name)))

    def in_numpy(numpy: Any) -> None:
        numpy.lib._datasource._file_openers._file_openers[None] = open

    def in_h5py(h5py: Any) -> None:
        patching.wrap(*for_the_script((h5py.File, "__init__", redirect.open_hdf5)))

    def in_sqlite(sqlite: Any) -> None:
        patching.install_under_every_name([for_the_script((sqlite, "connect", redirect.connect))])

    for module, action in {"numpy": in_numpy, "h5py": in_h5py, "sqlite3": in_sqlite}.items():
        patching.after_import(module, action)


def for_the_script(patch: Patch) -> Patch:
    """The overlay's own calls get the original."""
    owner, name, override = patch

    def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if view.thread.unhooked:
            return original(*args, **kwargs)
        return override(original, *args, **kwargs)

    return owner, name, call


class _Redirect:
    def __init__(self, overlay: Overlay) -> None:
        self.overlay = overlay

    def patches(self) -> list[Patch]:
        overlay = self.overlay
        in_os: dict[str, Override] = {
            "open": self.open_descriptor,
            "scandir": self.scan,
            "listdir": self.list,
            "chdir": lambda f, path: f(overlay.reading(path)),
            "mkdir": _changing(overlay.make_folder),
            "rmdir": _changing(functools.partial(overlay.delete, folder=True)),
            **dict.fromkeys(("remove", "unlink"), _changing(overlay.delete)),
            **dict.fromkeys(("rename", "replace"), self.move),
            **dict.fromkeys(("link", "symlink"), self.link),
            **dict.fromkeys(_INSPECTING, self.inspect),
            **dict.fromkeys(_ALTERING, self.alter),
        }
        return [
            (builtins, "open", self.open),
            *((os, name, override) for name, override in in_os.items() if hasattr(os, name)),
            (shutil, "rmtree", self.remove_tree),
        ]

    def _opening(self, path: Any, mode: str, action: Any) -> Any:
        if not set(mode) & set("wax+"):
            return self.overlay.read(path, action)
        return action(self.overlay.writing(path, keep="w" not in mode or "-" in mode))

    def open(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener") or not _is_on_disk(file):
            return original(file, mode, *args, **kwargs)
        try:
            opened = self._opening(file, mode, lambda path: original(path, mode, *args, **kwargs))
        except OSError as error:
            error.filename = os.fspath(file)
            raise
        raw = getattr(opened, "buffer", opened)
        getattr(raw, "raw", raw).name = os.fspath(file)
        return opened

    def open_descriptor(
        self, original: Any, path: Any, flags: int, *args: Any, **kwargs: Any
    ) -> int:
        path = plain_path(path, kwargs.pop("dir_fd", None))
        if flags & _WRITES and not flags & os.O_DIRECTORY:  # A file with no name has that flag.
            path = self.overlay.writing(path, keep=not flags & os.O_TRUNC)
        else:
            path = self.overlay.reading(path, follow=not flags & os.O_NOFOLLOW)
        return original(path, flags, *args, **kwargs)

    def open_hdf5(
        self, original: Any, file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any
    ) -> None:
        def construct(path: Any) -> None:
            original(file, path, mode, *args, **kwargs)

        self._opening(name, mode or "r", construct) if _is_on_disk(name) else construct(name)

    def connect(self, original: Any, database: Any, *args: Any, **kwargs: Any) -> Any:
        name = os.fsdecode(database)
        is_uri = name.startswith("file:")
        path, mark, query = name[5:].removeprefix("//").partition("?") if is_uri else (name, "", "")
        if path in ("", ":memory:") or "mode=memory" in query:
            return original(database, *args, **kwargs)
        path = self._opening(path, "r" if "mode=ro" in query else "a", str)
        return original(f"file:{path}{mark}{query}" if is_uri else path, *args, **kwargs)

    def inspect(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_on_disk(path):
            return original(path, *args, **kwargs)
        follow = original.__name__ not in ("lstat", "readlink")
        follow = follow and kwargs.get("follow_symlinks", True)
        whole = plain_path(path, kwargs.pop("dir_fd", None))
        try:
            return self.overlay.read(whole, lambda one: original(one, *args, **kwargs), follow)
        except OSError as error:
            self.overlay.after_looking_for(whole)
            error.filename = os.fspath(path)
            raise

    def alter(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        whole = plain_path(path, kwargs.pop("dir_fd", None))
        return original(self.overlay.writing(whole, keep=True), *args, **kwargs)

    def move(self, original: Any, src: Any, dst: Any, **options: Any) -> None:
        source, target = (
            plain_path(src, options.get("src_dir_fd")),
            plain_path(dst, options.get("dst_dir_fd")),
        )
        self.overlay.move(source, target, lambda: original(src, dst, **options))

    def link(self, original: Any, src: Any, dst: Any, *args: Any, **options: Any) -> None:
        target = plain_path(dst, options.get("dir_fd", options.get("dst_dir_fd")))
        if self.overlay.mode(target):
            raise view.error(errno.EEXIST, dst)
        place = self.overlay.writing(target)
        if original.__name__ == "link" and (place is not target or self.overlay.differs(src)):
            shutil.copy2(plain_path(src, options.get("src_dir_fd")), target)
        elif place is target:
            original(src, dst, *args, **options)
        else:
            original(src, place)

    def _listing(self, path: Any, real: Any) -> Any:
        """What `real()` lists, or None if the overlay differs. It may come to differ meanwhile."""
        self.overlay.after_looking_for(path)
        try:
            found = None if self.overlay.differs(path) else real()
        except OSError:
            if not self.overlay.differs(path):
                raise
        return None if self.overlay.differs(path) else found

    def _names(self, path: Any) -> Any:
        names = self.overlay.names(path)
        return [*map(os.fsencode, names)] if isinstance(path, bytes) else names

    def list(self, original: Any, path: Any = None) -> Any:
        path = "." if path is None else path
        found = self._listing(path, lambda: original(self.overlay.reading(path)))
        return self._names(path) if found is None else found

    def scan(self, original: Any, path: Any = None) -> Any:
        path = "." if path is None else path
        if (found := self._listing(path, lambda: [*original(path)])) is None:
            found = [_Entry(os.fspath(path), name) for name in self._names(path)]
        return _Listing(iter(found))

    def remove_tree(
        self, original: Any, path: Any, ignore_errors: bool = False, *args: Any, **kwargs: Any
    ) -> None:
        whole = plain_path(path, kwargs.get("dir_fd"))
        directly = functools.partial(original, path, ignore_errors, *args, **kwargs)
        if stat.S_ISDIR(self.overlay.mode(whole)):
            self.overlay.delete_tree(whole, directly)
        else:
            directly()  # It fails, or ignores that, in its own way.


def _changing(change: Any) -> Override:
    def override(original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        change(plain_path(path, kwargs.get("dir_fd")), lambda: original(path, *args, **kwargs))

    return override


def _is_on_disk(path: Any) -> bool:
    return isinstance(path, str | bytes | os.PathLike) and "://" not in os.fsdecode(path)


def plain_path(path: Any, folder: int | None) -> Any:
    """Turn a path relative to an open folder into a plain one."""
    if folder is None:
        return path
    if os.path.isdir("/proc/self/fd"):
        return os.path.join(os.readlink(f"/proc/self/fd/{folder}"), os.fsdecode(path))
    fcntl = importlib.import_module("fcntl")  # This is macOS.
    found = fcntl.fcntl(folder, fcntl.F_GETPATH, bytes(1024))
    return os.path.join(os.fsdecode(found.rstrip(b"\0")), os.fsdecode(path))


class _Entry:
    """An `os.DirEntry` of the overlay."""

    def __init__(self, folder: Any, name: Any) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())

    def is_junction(self) -> bool:
        return False

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return Path(os.fsdecode(self.path)).stat(follow_symlinks=follow_symlinks)


class _Listing:
    """What `os.scandir` returns."""

    def __init__(self, entries: Iterator[Any]) -> None:
        self._entries = entries

    def __iter__(self) -> "_Listing":
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> "_Listing":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
