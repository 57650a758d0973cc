"""Replacing functions and methods of other libraries, for a while or for good.

This module also runs in the interpreter of a script that is checked. TensorFlow requires wrapt.
"""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any, cast

import wrapt

from samestep.compat import versions

Override = Callable[..., Any]  # Called with the original, and then with the original's arguments.
Patch = tuple[Any, str, Override]  # A class or module, the name in it, and what takes its place.

_patching = threading.RLock()


def after_import(module: str, action: Callable[[ModuleType], object]) -> None:
    """Call `action` with the module as soon as it has been imported, which may be now."""
    wrapt.register_post_import_hook(action, module)


def after_first_import(modules: Iterable[str], action: Callable[[], object]) -> None:
    """Act once, when one of the modules is imported. If they import each other, wait for all."""
    waiting = set(modules)

    def imported(name: str, _: ModuleType) -> None:
        if name in waiting:
            waiting.remove(name)
            if not any(other in sys.modules for other in waiting):
                waiting.clear()
                action()

    for name in sorted(waiting):
        after_import(name, functools.partial(imported, name))


def wrap(owner: Any, name: str, override: Override) -> Any:
    """Apply one patch for the rest of the process, and return what now goes by that name."""
    original = getattr(owner, name)
    _apply(owner, name, override)
    patched = getattr(owner, name)
    with contextlib.suppress(ValueError, TypeError):  # Keras 2 does not follow `__wrapped__`.
        vars(patched)["__signature__"] = inspect.signature(original)
    return patched


def install(patches: Iterable[Patch]) -> None:
    """Apply patches for the rest of the process."""
    for patch in patches:
        with versions.private_names():
            wrap(*patch)


def install_under_every_name(patches: Iterable[Patch]) -> list[tuple[Any, Any]]:
    """Also where other modules have imported the functions. Returns each with its replacement."""
    replaced: dict[int, tuple[Any, Any]] = {}
    for owner, name, override in patches:
        original = getattr(owner, name)
        patched = wrap(owner, name, override)
        if inspect.ismodule(owner) and inspect.isroutine(original):
            replaced[id(original)] = original, patched
    for name, module in list(sys.modules.items()):
        # Python's imports go through its built-in modules. A lazy module is not to be woken.
        if issubclass(type(module), ModuleType) and name not in sys.builtin_module_names:
            names = object.__getattribute__(module, "__dict__")
            for alias, value in list(names.items()):
                while id(value) in replaced:
                    names[alias] = value = replaced[id(value)][1]
    return list(replaced.values())


@contextlib.contextmanager
def overriding(patches: Iterable[Patch]) -> Iterator[None]:
    """Apply patches for a while. Other threads still get the originals."""
    thread = threading.get_ident()

    def on_this_thread(override: Override) -> Override:
        def dispatch(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread:
                return override(original, *args, **kwargs)
            return original(*args, **kwargs)

        return dispatch

    with _patching, contextlib.ExitStack() as undo:
        for owner, name, override in patches:
            before = vars(owner).get(name)
            with versions.private_names():
                _apply(owner, name, on_this_thread(override))
            if before is None:
                undo.callback(delattr, owner, name)
            else:
                undo.callback(setattr, owner, name, before)
        yield


def _apply(owner: Any, name: str, override: Override) -> None:
    """With a plain function: wrapt's proxy would pass AutoGraph's mark on to the original."""
    original = getattr(owner, name)

    @functools.wraps(original, updated=() if isinstance(original, type) else ("__dict__",))
    def patched(*args: Any, **kwargs: Any) -> Any:
        return override(original, *args, **kwargs)

    # AutoGraph is not to rewrite this, and `do_not_convert` would turn it off for all it calls.
    vars(patched).pop("_tf_decorator", None)
    vars(patched)["autograph_info__"] = None
    if inspect.isbuiltin(original) and inspect.ismodule(owner):
        patched.__module__ = owner.__name__  # Where pickle will look for it.

    def in_place_of(found: Any) -> Any:
        return staticmethod(patched) if isinstance(found, staticmethod | classmethod) else patched

    wrapt.wrap_object(owner, name, cast(Any, in_place_of))
