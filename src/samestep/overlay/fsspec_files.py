"""Has URLs that are opened through fsspec, as pandas does, go through an overlay too."""

import contextlib
import functools
import stat
from typing import Any

from samestep.compat import patching
from samestep.overlay import stores, view
from samestep.overlay.python_files import for_the_script
from samestep.overlay.view import Overlay

_LEFT_ALONE = {"file", "local", "memory", "http", "https", "zip", "tar"}


def install(overlay: Overlay) -> None:
    def patch(fsspec: Any) -> None:
        opening = fsspec.AbstractFileSystem, "open", functools.partial(_open, overlay)
        patching.install([for_the_script(opening)])

    patching.after_import("fsspec", patch)


def _open(
    overlay: Overlay, original: Any, system: Any, path: Any, mode: str = "rb", *args: Any, **kw: Any
) -> Any:
    scheme = system.protocol if isinstance(system.protocol, str) else system.protocol[0]
    url = f"{scheme}://{str(path).rpartition('://')[2]}"
    # Text and compression are laid over a second call, which asks for plain bytes.
    if scheme not in _LEFT_ALONE and "b" in mode and not kw.get("compression"):
        stores.by_scheme.setdefault(scheme, _Store(system))
        found = overlay.reading(url) if mode == "rb" else overlay.writing(url, "w" not in mode)
        if "://" not in found:
            return view.unhooked(open)(found, mode)
    return original(system, path, mode, *args, **kw)


class _Store:
    def __init__(self, system: Any) -> None:
        self._system = system

    def mode(self, path: str) -> int:
        self._system.invalidate_cache(path)
        with contextlib.suppress(OSError):
            return stat.S_IFREG if self._system.info(path)["type"] == "file" else stat.S_IFDIR
        return 0

    def names(self, path: str) -> list[str]:
        return [name.rpartition("/")[2] for name in self._system.ls(path, detail=False)]

    def fetch(self, path: str, local: str) -> None:
        self._system.get_file(path, local)

    def put(self, local: str, path: str) -> None:
        self._system.put_file(local, path)

    def remove(self, path: str) -> None:
        self._system.rm(path)
