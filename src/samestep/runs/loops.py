"""Where a script stands in its `for` loops, in terms that its workers and its reruns share."""

import ast
import contextlib
import functools
import linecache
import os
import sys
import tempfile
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

from samestep import callers
from samestep.compat import patching

# The path in what each function of `tempfile` returns. TemporaryDirectory calls the first.
_PATH_OF: dict[str, Callable[[Any], Any]] = {
    "mkdtemp": lambda path: path,
    "mktemp": lambda path: path,
    "mkstemp": lambda opened: opened[1],
    "NamedTemporaryFile": lambda file: file.name,
}
_temporary_names: set[str] = set()


def values() -> list[tuple[str, Any]]:
    """The numbers and strings that the variables of the script's running `for` loops hold."""
    found: list[tuple[str, Any]] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        for lines, names in _loops(frame.f_code.co_filename):
            if frame.f_lineno in lines:
                held = ((name, frame.f_locals.get(name)) for name in names)
                found += [
                    (name, _repeatable(value))
                    for name, value in held
                    if isinstance(value, int | float | str | np.number)
                ]
        frame = frame.f_back
    return found


def watch_temporary_names() -> None:
    """`tempfile` makes other names on each worker and in each run, so `values` leaves them out."""

    def make(path_of: Callable[[Any], Any], stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        made = stock(*args, **kwargs)
        _temporary_names.add(os.path.basename(os.fsdecode(path_of(made))))
        return made

    patching.install_under_every_name(
        (tempfile, name, functools.partial(make, path_of)) for name, path_of in _PATH_OF.items()
    )


def _repeatable(value: Any) -> Any:
    """Of a temporary path, only what follows the name that `tempfile` made."""
    value = value.item() if isinstance(value, np.generic) else value
    parts = value.split(os.sep) if isinstance(value, str) else []
    made = [i for i, part in enumerate(parts) if part in _temporary_names]
    return os.sep.join(["<temporary>", *parts[made[-1] + 1 :]]) if made else value


@functools.cache
def _loops(filename: str) -> list[tuple[range, list[str]]]:
    """The lines of each loop's body, and its variables."""
    with contextlib.suppress(SyntaxError, ValueError):
        tree = ast.parse(
            "".join(linecache.getlines(filename) if callers.is_users(filename) else "")
        )
        return [
            (
                range(loop.body[0].lineno, (loop.body[-1].end_lineno or 0) + 1),
                [node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name)],
            )
            for loop in ast.walk(tree)
            if isinstance(loop, ast.For)
        ]
    return []
