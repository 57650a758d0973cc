"""What a script sees: the real files, under the changes that it has made in a scratch folder."""

import contextlib
import errno
import functools
import os
import shutil
import stat
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from samestep.overlay import stores
from samestep.overlay.stores import DISK

Method = TypeVar("Method", bound=Callable[..., Any])
Action = Callable[[], Any]  # The script's own call, for when the overlay leaves a file alone.
Quietly = Callable[[], contextlib.AbstractContextManager[Any]]  # Entered around ops that are ours.

_SYSTEM = ("/dev/", "/proc/", "/sys/")
_MOST_LINKS = 40


class _Thread(threading.local):
    unhooked = False  # The overlay itself is at work, and gets the real files.
    purpose = ""  # Why the script is writing, if that is known: "saving" or "temporary".


thread = _Thread()


def unhooked(method: Method) -> Method:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        before, thread.unhooked = thread.unhooked, True
        try:
            return method(*args, **kwargs)
        finally:
            thread.unhooked = before

    return cast(Method, call)


@contextlib.contextmanager
def purpose(name: str) -> Iterator[None]:
    before, thread.purpose = thread.purpose, name or thread.purpose
    try:
        yield
    finally:
        thread.purpose = before


def error(code: int, path: Any) -> OSError:
    return OSError(code, os.strerror(code), os.fspath(path))


class Layer:
    """Files that stand in for real ones: ROOT/a/b for /a/b."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.hidden: set[str] = set()  # Real files that are to seem absent.

    def has(self, name: str) -> bool:
        """Whether it has a say about this file, or about anything in this folder."""
        return name in self.hidden or bool(DISK.mode(self.root + name))

    def place(self, name: str) -> str:
        os.makedirs(os.path.dirname(self.root + name), exist_ok=True)
        return self.root + name

    def hide(self, name: str) -> None:
        self.place(name)
        self.hidden.add(name)


class Overlay:
    """Maps the paths that a script names to those to use. This class diverts every write."""

    def __init__(self, root: str, own: list[str]) -> None:
        self.changes = Layer(root)
        self.layers = [self.changes]  # The first that has a file decides.
        self.own = set(own)  # These, and all below them, are used as they are.
        self._plain_folders: set[str] = set()  # Known to have no link in their names.

    def diverts(self, name: str, keep: bool = False) -> bool:
        """Whether a change to this file stays in the scratch folder."""
        return True

    def before_change(self, names: list[str], removing: bool) -> None:
        """These files are about to change. With `removing`, their content is not written to."""

    def after_making(self, folder: str) -> None:
        """The script has made this folder."""

    def after_looking_for(self, path: Any) -> None:
        """The script has listed this folder, or has not found this file."""

    def translates_in_graphs(self, use: str) -> bool:
        """Whether a graph's op is to ask the overlay for its paths each time that it runs."""
        return True

    @unhooked
    def name_of(self, path: Any, follow: bool = True) -> str | None:
        """The absolute name with links resolved, or None if the overlay leaves the file alone."""
        if isinstance(path, int) or not (name := os.fsdecode(path).removeprefix("file://")):
            return None
        if name.partition("://")[0] in stores.by_scheme and "://" in name:
            name = stores.name_of_url(name)
        elif "://" in name:
            return None
        else:
            name = name if os.path.isabs(name) else os.path.join(os.getcwd(), name)
            name = self._resolve(name.removeprefix(self.changes.root), follow, 0)
        return None if self._is_own(name) else name

    def _resolve(self, path: str, follow: bool, links: int) -> str:
        if path.startswith(_SYSTEM):
            return path
        parts = [part for part in path.split(os.sep) if part not in ("", ".")]
        name = os.sep
        for position, part in enumerate(parts, 1):
            name = os.path.dirname(name) if part == ".." else os.path.join(name, part)
            if name in self._plain_folders or not (follow or position < len(parts)):
                continue
            mode = DISK.mode(found := self._find(name))
            if stat.S_ISLNK(mode) and links < _MOST_LINKS:
                target = os.path.join(os.path.dirname(name), os.readlink(found), *parts[position:])
                return self._resolve(target, follow, links + 1)
            if stat.S_ISDIR(mode):
                self._plain_folders.add(name)
        return name

    def _is_own(self, name: str) -> bool:
        if (name + os.sep).startswith(_SYSTEM):
            return True
        while name and name not in self.own:
            name = name.rpartition(os.sep)[0]
        return bool(name)

    def _find(self, name: str) -> str:
        return next((layer.root + name for layer in self.layers if layer.has(name)), name)

    def _mode(self, name: str) -> int:
        return stores.mode(self._find(name))

    def _is_diverted(self, name: str, keep: bool = False) -> bool:
        """A folder may be in the scratch folder only because of a file in it."""
        mode = DISK.mode(self.changes.root + name)
        if name in self.changes.hidden or (mode and not stat.S_ISDIR(mode & stores.mode(name))):
            return True
        return self.diverts(name, keep)

    @unhooked
    def differs(self, path: Any) -> bool:
        """Whether this file, or anything in this folder, is not as it really is."""
        name = self.name_of(path)
        return name is not None and self._find(name) != name

    @unhooked
    def written(self, path: Any) -> str | None:
        """Where the script's own version of this file or folder is, if there is one."""
        name = self.name_of(path)
        return self.changes.root + name if name and self.changes.has(name) else None

    @unhooked
    def reading(self, path: Any, follow: bool = True) -> Any:
        if (name := self.name_of(path, follow)) is None:
            return path
        found = self._find(name)
        if found != name and stat.S_ISDIR(DISK.mode(found)) and stat.S_ISDIR(DISK.mode(name)):
            return name  # The layer's folder holds only what has changed in the real one.
        return stores.locate(found)[1]

    def read(self, path: Any, action: Callable[[Any], Any], follow: bool = True) -> Any:
        """Call `action` with the path to read."""
        return action(self.reading(path, follow))

    @unhooked
    def mode(self, path: Any) -> int:
        name = self.name_of(path, follow=False)
        return DISK.mode(path) if name is None else self._mode(name)

    @unhooked
    def writing(self, path: Any, keep: bool = False, parents: bool = False) -> Any:
        """Where to write. `keep` copies the present content there; `parents` makes folders."""
        if (name := self.name_of(path)) is None:
            return path
        self.before_change([*(self._missing_parents(name) if parents else ()), name], False)
        if not self._is_diverted(name, keep):
            self._make_real_parent(name)
            return path
        if not parents:
            self._require_parent(name, path)
        found = self._find(name)
        place = self.changes.place(name)
        if found != place and stat.S_ISDIR(mode := stores.mode(found)):
            os.makedirs(place, exist_ok=True)
        elif found != place and keep and stat.S_ISREG(mode):
            store, source = stores.locate(found)
            store.fetch(source, place)
        return place

    def _missing_parents(self, name: str) -> list[str]:
        parent = os.path.dirname(name)
        if stores.scheme_of(name) or self._mode(parent):
            return []
        return [*self._missing_parents(parent), parent]

    def _require_parent(self, name: str, path: Any) -> None:
        if not stores.scheme_of(name) and not stat.S_ISDIR(self._mode(os.path.dirname(name))):
            raise error(errno.ENOENT, path)

    def _make_real_parent(self, name: str) -> None:
        parent = os.path.dirname(name)
        if not stores.scheme_of(name) and DISK.mode(self.changes.root + parent):
            os.makedirs(parent, exist_ok=True)

    @unhooked
    def names(self, path: Any) -> list[str]:
        if (name := self.name_of(path)) is None:
            return os.listdir(path)
        if not stat.S_ISDIR(mode := self._mode(name)):
            raise error(errno.ENOTDIR if mode else errno.ENOENT, path)
        found: list[str] = []
        for folder in (name, *(layer.root + name for layer in reversed(self.layers))):
            store, where = stores.locate(folder)
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                found += store.names(where)
        hidden = set().union(*(layer.hidden for layer in self.layers))
        inside = {one: os.path.join(name, one) for one in found}
        return [one for one, full in inside.items() if full not in hidden or self._mode(full)]

    def _tree(self, name: str) -> list[str]:
        """What to add to a name for itself and for all below it, parents first."""
        if not stat.S_ISDIR(self._mode(name)):
            return [""]
        inner = [os.sep + one for one in self.names(stores.locate(name)[1])]
        return ["", *(one + below for one in inner for below in self._tree(name + one))]

    @unhooked
    def make_folder(self, path: Any, directly: Action) -> None:
        if (name := self.name_of(path, follow=False)) is None:
            return directly()
        if self._mode(name):
            raise error(errno.EEXIST, path)
        self._require_parent(name, path)
        try:
            place = self.writing(path)
            directly() if place is path else os.mkdir(place)
        finally:
            self.after_making(name)
        return None

    @unhooked
    def delete(self, path: Any, directly: Action, folder: bool = False) -> None:
        if (name := self.name_of(path, follow=False)) is None:
            return directly()
        if not (mode := self._mode(name)) and self._find(name) != name:
            raise error(errno.ENOENT, path)
        self.before_change([name], True)
        if not mode or not self._involves(name):
            return directly()
        if stat.S_ISDIR(mode) != folder:
            raise error(errno.ENOTDIR if folder else errno.EISDIR, path)
        if folder and self.names(path):
            raise error(errno.ENOTEMPTY, path)
        return self._remove(name)

    @unhooked
    def delete_tree(self, path: Any, directly: Action) -> None:
        if (name := self.name_of(path, follow=False)) is None:
            return directly()
        if not self._mode(name):
            raise error(errno.ENOENT, path)
        tree = [name + below for below in self._tree(name)]
        self.before_change(tree, True)
        if not self._involves(name):
            return directly()
        for one in reversed(tree):
            self._remove(one)
        return None

    def _involves(self, name: str | None) -> bool:
        return name is not None and (self._is_diverted(name) or self._find(name) != name)

    def _remove(self, name: str) -> None:
        self._plain_folders.discard(name)
        if self._is_own(name) or not self._is_diverted(name):
            store, where = stores.locate(name)
            with contextlib.suppress(FileNotFoundError):
                store.remove(where)
        else:
            self.changes.hide(name)
        if DISK.mode(place := self.changes.root + name):
            shutil.rmtree(place) if stat.S_ISDIR(DISK.mode(place)) else os.remove(place)

    @unhooked
    def move(self, source: Any, target: Any, directly: Action) -> None:
        names = self.name_of(source, False), self.name_of(target, False)
        if names == (None, None):
            return directly()
        old, new = names[0] or _absolute(source), names[1] or _absolute(target)
        if not (mode := self._mode(old)):
            raise error(errno.ENOENT, source)
        tree = self._tree(old)
        for name, replaced in zip(names, (False, True), strict=True):
            self.before_change([name + below for below in tree if name], replaced)
        if not any(map(self._involves, names)):
            return directly()
        if old == new:
            return None
        self._require_parent(new, target)
        if new.startswith(old + os.sep):
            raise error(errno.EINVAL, source)
        if (there := self._mode(new)) and stat.S_ISDIR(there) != stat.S_ISDIR(mode):
            raise error(errno.EISDIR if stat.S_ISDIR(there) else errno.ENOTDIR, target)
        if stat.S_ISDIR(there) and self.names(target):
            raise error(errno.ENOTEMPTY, target)
        for below in tree:
            self._carry(old + below, new + below)
        for below in reversed(tree):
            self._remove(old + below)
        return None

    def _carry(self, old: str, new: str) -> None:
        """One file, or a folder without its content. What remains of `old` is still to remove."""
        diverted = not self._is_own(new) and self._is_diverted(new)
        found = self._find(old)
        if not diverted:
            self._make_real_parent(new)
        if stat.S_ISDIR(stores.mode(found)):
            if diverted or not stores.scheme_of(new):
                os.makedirs(self.changes.place(new) if diverted else new, exist_ok=True)
            return
        if found != self.changes.root + old:
            store, where = stores.locate(found)
            store.fetch(where, found := f"{self.changes.root}.{threading.get_ident()}")
        else:
            self.changes.hide(old)
        store, where = (DISK, self.changes.place(new)) if diverted else stores.locate(new)
        store.put(found, where)


def _absolute(path: Any) -> str:
    folder, name = os.path.split(os.fsdecode(path).removeprefix("file://").rstrip(os.sep))
    return os.path.join(os.path.realpath(folder), name)
