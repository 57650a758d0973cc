"""Says which line of the user's code, and which part of the libraries, is running."""

import contextlib
import os
import site
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import tensorflow as tf

from samestep.check.evidence import Place
from samestep.check.probe import hooks, state
from samestep.compat import patching, probe_names, probe_ops


class Origin(NamedTuple):
    """The circumstances in which an op was made."""

    line: Place | None = None  # the innermost line of the user's code
    owner: Place | None = None  # where the stock layer or loss at work was made, if one is
    launch: Place | None = None  # the `strategy.run` call
    tags: frozenset[str] = frozenset()
    replica: int | None = None
    taped: bool = False

    @property
    def place(self) -> Place | None:
        """The line that the user would edit to change this op."""
        return self.owner or self.line

    def under(self, caller: "Origin") -> "Origin":
        """A function is traced once and called from anywhere, so the caller has the last word."""
        return Origin(
            self.line or caller.line,
            self.owner,
            caller.launch or self.launch,
            self.tags | (caller.tags & _INHERITED),
            self.replica if caller.replica is None else caller.replica,
            self.taped or caller.taped,
        )


class _Thread(threading.local):
    merging: Origin | None = None

    def __init__(self) -> None:
        self.owners: list[tuple[FrameType, Place | None]] = []


_INHERITED = frozenset({"backward", "update", "loss"})  # they hold in user code that is called back
_OURS = str(Path(__file__).parents[2]) + os.sep
_PROBE = os.path.dirname(__file__) + os.sep
_GLUE_FILES = (_PROBE, patching.__file__, probe_ops.__file__)
_LIBRARIES = (
    _OURS,
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    *(path + os.sep for path in (*site.getsitepackages(), site.getusersitepackages())),
)
_USER, _GENERATED, _GLUE = "user", "generated", "glue"
_TAGS = probe_names.tags_by_function()
_kinds: dict[int, tuple[CodeType, tuple[str, ...]]] = {}
_generated: dict[str, dict[int, Place]] = {}
_thread = _Thread()
user_folders: list[str] = []  # the user's own code, even if it is installed like a library


def is_user_file(file: str) -> bool:
    if file in state.job.sources or file.startswith(tuple(user_folders)):
        return True
    return os.path.isabs(file) and not file.startswith(_LIBRARIES)


def _kind(frame: FrameType) -> tuple[str, ...]:
    code = frame.f_code
    if known := _kinds.get(id(code)):
        return known[1]
    file, module = code.co_filename, str(frame.f_globals.get("__name__"))
    if file in _generated:
        kind: tuple[str, ...] = (_GENERATED,)
    elif is_user_file(file):
        kind = (_USER,)
    elif module.startswith(probe_names.AUTOGRAPH) or file.startswith(_GLUE_FILES):
        kind = (_GLUE,)
    else:
        kind = (*_TAGS.get((module, ""), ()), *_TAGS.get((module, code.co_name), ()))
    _kinds[id(code)] = code, kind
    return kind


def of_frame(frame: FrameType) -> Place | None:
    kind = _kind(frame)
    if _USER in kind:
        return Place(frame.f_code.co_filename, frame.f_lineno or 0)
    if _GENERATED in kind:
        return _generated[frame.f_code.co_filename].get(frame.f_lineno)
    return None


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def main_frames() -> Iterator[FrameType]:
    return _outwards(sys._current_frames().get(threading.main_thread().ident or 0))


replica = probe_ops.replica_of_this_thread


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def on_script_thread() -> bool:
    """False in the threads that load data, which run alongside the steps."""
    return on_main_thread() or replica() is not None


def stack() -> list[Place]:
    """The user's lines that are running, innermost first."""
    frames = list(_outwards(sys._getframe(1)))
    if not on_main_thread():
        frames += main_frames()
    return [place for frame in frames if (place := of_frame(frame))]


def here(argument: str = "") -> Place | None:
    line = origin().line
    return line and Place(line.file, line.line, argument)


def caller() -> Place | None:
    """The user's line, only if it called the wrapped function itself."""
    for frame in _outwards(sys._getframe(1)):
        if _GLUE not in _kind(frame):
            return of_frame(frame)
    return None


def all_tags() -> set[str]:
    """The tags of the whole stack, also of the library calls that called the user's code."""
    return {tag for frame in _outwards(sys._getframe(1)) for tag in _kind(frame)}


def origin() -> Origin:
    line = owner = None
    tags: set[str] = set()
    owning, made = _thread.owners[-1] if _thread.owners else (None, None)
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if kind := _kind(frame):
            if frame is _merge_frame:
                break
            if line is not None:
                tags.update(_INHERITED.intersection(kind))
            elif frame is owning:
                owner = made
            else:
                line = of_frame(frame)
                tags.update(kind)
        frame = frame.f_back
    tags -= {_USER, _GENERATED, _GLUE}
    index, launch = replica(), None
    if index is not None:
        launch = next(filter(None, map(of_frame, main_frames())), None)
    elif (merging := _thread.merging) is not None:
        launch = merging.launch
        if line is None:
            line, owner, tags = merging.line, merging.owner, tags | merging.tags
    return Origin(line or launch, owner, launch, frozenset(tags), index, probe_ops.taping())


@contextlib.contextmanager
def owned_by(made: Place | None) -> Iterator[None]:
    """Attribute to `made` the ops that library code makes below the calling frame."""
    _thread.owners.append((sys._getframe(2), made))
    try:
        yield
    finally:
        _thread.owners.pop()


def in_traceback(error: BaseException) -> Place | None:
    """The innermost line of the user's code that the error passed through."""
    for file, line in probe_ops.original_stack(error):
        if is_user_file(file) and file not in _generated:
            return Place(file, line)
    place, entry = None, error.__traceback__
    while entry is not None:
        file = entry.tb_frame.f_code.co_filename
        if file in _generated:
            place = _generated[file].get(entry.tb_lineno, place)
        elif is_user_file(file):
            place = Place(file, entry.tb_lineno)
        entry = entry.tb_next
    return place


def of_function(function: Any) -> Place | None:
    code = getattr(function, "__code__", None)
    known = code is not None and is_user_file(code.co_filename)
    return Place(code.co_filename, code.co_firstlineno) if code and known else None


@hooks.on("convert function")
def _map_generated_lines(original: Any, *args: Any) -> Any:
    converted = original(*args)
    lines = _generated.setdefault(converted.__code__.co_filename, {})
    for generated, (file, line) in probe_ops.original_lines(converted).items():
        if is_user_file(file):
            lines[generated] = Place(file, line)
    return converted


_merge_frame: FrameType | None = None


@hooks.on("merge call")
def _carry_origin(original: Any, context: Any, function: Callable[..., Any], *rest: Any) -> Any:
    """A merge function runs on the main thread, but on behalf of the replica's line."""
    asked_from = origin()

    @tf.autograph.experimental.do_not_convert
    def merge(*args: Any, **kwargs: Any) -> Any:
        global _merge_frame
        before = _thread.merging, _merge_frame
        _thread.merging, _merge_frame = asked_from, sys._getframe()
        try:
            return function(*args, **kwargs)
        finally:
            _thread.merging, _merge_frame = before

    return original(context, merge, *rest)
