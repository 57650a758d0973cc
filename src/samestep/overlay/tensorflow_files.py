"""Has TensorFlow's own file access, which bypasses Python's, go through an overlay too."""

import contextlib
import errno
import fnmatch
import functools
import importlib
import inspect
import os
import re
import stat
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.compat import patching, probe_names, probe_ops
from samestep.compat.patching import Override, Patch
from samestep.overlay import stores, view
from samestep.overlay.python_files import for_the_script
from samestep.overlay.view import Overlay, Quietly

_ERRORS = {
    errno.ENOENT: tf.errors.NotFoundError,
    errno.EEXIST: tf.errors.AlreadyExistsError,
    errno.EACCES: tf.errors.PermissionDeniedError,
}
_graphs: list[Any] = []  # TensorFlow holds only weak references to the functions that they call.


def install(overlay: Overlay, quietly: Quietly) -> None:
    stores.by_scheme |= dict.fromkeys(
        set(tf.io.gfile.get_registered_schemes()) - {"", "file"}, _Store()
    )
    overrides = {
        target: functools.partial(_on_op, overlay, quietly, uses)
        for target, uses in probe_names.FILE_OPS.items()
    } | {
        target: functools.partial(_on_call, overlay, *argument)
        for target, argument in probe_names.FILE_CALLS.items()
    }
    patches: list[Patch] = [(*probe_names.resolve(name), one) for name, one in overrides.items()]
    file_io = importlib.import_module(probe_names.FILE_IO)
    patches += [(file_io, name, _as_tensorflow(one)) for name, one in _gfile(overlay).items()]
    patching.install_under_every_name(map(for_the_script, patches))


class _Store:
    def mode(self, path: str) -> int:
        if tf.io.gfile.isdir(path):
            return stat.S_IFDIR
        return stat.S_IFREG if tf.io.gfile.exists(path) else 0

    def names(self, path: str) -> list[str]:
        found = tf.io.gfile.listdir(path) if tf.io.gfile.isdir(path) else []
        return [name.rstrip("/") for name in found]

    def fetch(self, path: str, local: str) -> None:
        tf.io.gfile.copy(path, local, overwrite=True)

    def put(self, local: str, path: str) -> None:
        tf.io.gfile.copy(local, path, overwrite=True)
        os.remove(local)

    def remove(self, path: str) -> None:
        with contextlib.suppress(tf.errors.NotFoundError):
            tf.io.gfile.rmtree(path) if tf.io.gfile.isdir(path) else tf.io.gfile.remove(path)


def _translate(overlay: Overlay, use: str, path: Any) -> Any:
    name = os.fsdecode(path)
    if use in ("write", "save"):
        with view.purpose("saving" * (use == "save")):
            return overlay.writing(name, parents=True)
    if use == "read":
        return overlay.reading(name)
    # Several files go by this name. One of them says whether they are the script's or the user's.
    member = {"prefix": ".index", "model": "/saved_model.pb", "folder": ""}[use]
    own = overlay.written(name + member)
    return own.removesuffix(member) if own else name


def _translate_all(overlay: Overlay, use: str, paths: Any) -> Any:
    paths = np.asarray(paths, dtype=object)
    if use == "pattern":
        found = [name for one in paths.flat for name in _matching(overlay, os.fsdecode(one))]
        return np.array(sorted(map(os.fsencode, found)), dtype=object)
    translated = [os.fsencode(_translate(overlay, use, path)) for path in paths.flat]
    return np.array(translated, dtype=object).reshape(paths.shape)


def _on_op(
    overlay: Overlay, quietly: Quietly, uses: dict[str, str], original: Any, *args: Any, **kw: Any
) -> Any:
    if probe_ops.exporting():  # These ops go into a SavedModel, and are not run here.
        return original(*args, **kw)
    given = inspect.signature(original).bind(*args, **kw).arguments
    for name, use in uses.items():
        translate = functools.partial(_translate_all, overlay, use)
        with quietly():
            paths = tf.convert_to_tensor(given[name], tf.string)
            if tf.executing_eagerly():
                given[name] = tf.constant(translate(paths.numpy()), tf.string)
            elif overlay.translates_in_graphs(use):
                _graphs.append(tf.compat.v1.get_default_graph())
                given[name] = tf.numpy_function(translate, [paths], tf.string, stateful=False)
                given[name].set_shape([None] if use == "pattern" else paths.shape)
            else:
                continue
        if use == "pattern":
            return given[name]
    return original(**given)


def _on_call(
    overlay: Overlay, position: int, name: str, use: str, original: Any, *args: Any, **kwargs: Any
) -> Any:
    path = args[position] if len(args) > position else kwargs[name]
    if isinstance(path, str | bytes | os.PathLike):
        path = _translate(overlay, use, path)
    with view.purpose("saving" * (use == "save")):
        if len(args) > position:
            return original(*args[:position], path, *args[position + 1 :], **kwargs)
        return original(*args, **kwargs | {name: path})


def _matching(overlay: Overlay, pattern: str) -> list[str]:
    """The files that match, by the names that the script knows."""
    fixed = re.split(r"[*?[]", pattern)[0]
    folder = fixed[: fixed.rfind("/") + 1]
    real = None if overlay.differs(folder or ".") else view.unhooked(tf.io.gfile.glob)(pattern)
    overlay.after_looking_for(pattern)
    if real is not None and not overlay.differs(folder or "."):
        return real
    found = [folder]
    for part in filter(None, pattern[len(folder) :].split("/")):
        inside, found = found, []
        for one in inside:
            with contextlib.suppress(OSError):
                names = fnmatch.filter(overlay.names(one or "."), part)
                found += [os.path.join(one or ".", name) for name in names]
    return found


def _gfile(overlay: Overlay) -> dict[str, Override]:
    def read(original: Any, path: Any, *args: Any) -> Any:
        try:
            return overlay.read(path, lambda found: original(os.fsdecode(found), *args))
        except tf.errors.NotFoundError:
            overlay.after_looking_for(path)
            raise

    def write(original: Any, path: Any, mode: Any) -> Any:
        return original(overlay.writing(path, keep=b"w" not in os.fsencode(mode)), mode)

    def children(original: Any, path: Any) -> Any:
        overlay.after_looking_for(path)
        return overlay.names(path) if overlay.differs(path) else original(path)

    def make(original: Any, path: Any) -> None:
        with contextlib.suppress(FileExistsError):
            overlay.make_folder(path, lambda: original(path))

    def make_all(original: Any, path: Any) -> None:
        name = os.fsdecode(path).removeprefix("file://").rstrip("/")
        make(original, path) if "://" in name else os.makedirs(name or ".", exist_ok=True)

    def refuse_to_overwrite(target: Any, overwrite: bool) -> None:
        if not overwrite and overlay.mode(target):
            raise view.error(errno.EEXIST, target)

    def copy(original: Any, source: Any, target: Any, overwrite: bool) -> None:
        refuse_to_overwrite(target, overwrite)
        original(overlay.reading(source), overlay.writing(target), True)

    def move(original: Any, source: Any, target: Any, overwrite: bool) -> None:
        refuse_to_overwrite(target, overwrite)
        overlay.move(source, target, lambda: original(source, target, overwrite))

    return {
        **dict.fromkeys(("FileExists", "IsDirectory", "Stat", "BufferedInputStream"), read),
        "WritableFile": write,
        "GetChildren": children,
        "GetMatchingFiles": lambda _, pattern: _matching(overlay, os.fsdecode(pattern)),
        "CreateDir": make,
        "RecursivelyCreateDir": make_all,
        "DeleteFile": lambda f, path: overlay.delete(path, lambda: f(path)),
        "DeleteRecursively": lambda f, path: overlay.delete_tree(path, lambda: f(path)),
        "CopyFile": copy,
        "RenameFile": move,
    }


def _as_tensorflow(override: Override) -> Override:
    """With TensorFlow's errors in place of Python's."""

    def call(original: Any, path: Any, *args: Any) -> Any:
        try:
            return override(original, path, *args)
        except OSError as error:
            kind = _ERRORS.get(error.errno or 0, tf.errors.FailedPreconditionError)
            name = os.fsdecode(error.filename or path)
            raise kind(None, None, f"{name}; {error.strerror}") from None

    return call
