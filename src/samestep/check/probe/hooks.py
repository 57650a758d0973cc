"""Wraps library functions, now or as soon as the script imports their package."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from samestep.check.probe import state
from samestep.compat import patching, probe_names

Around = TypeVar("Around", bound=Callable[..., Any])

_waiting: dict[str, list[tuple[str, Callable[..., Any]]]] = defaultdict(list)


def on(name: str) -> Callable[[Around], Around]:
    """Have `around(original, *args, **kwargs)` stand in for each function of a hook."""

    def register(around: Around) -> Around:
        for target in probe_names.applicable(probe_names.HOOKS[name]):
            at(target, around)
        return around

    return register


def at(target: str, around: Callable[..., Any]) -> None:
    _waiting[probe_names.package_of(target)].append((target, around))


def install() -> None:
    for package in list(_waiting):
        patching.after_import(package, _install)


def _install(module: Any) -> None:
    package = module.__name__
    hooks = _waiting.pop(package, [])
    tags = probe_names.applicable(name for names in probe_names.TAGS.values() for name in names)
    with state.needing_private_names():
        found = [(*probe_names.resolve(target), around) for target, around in hooks]
        for name in tags:  # a tag that matches nothing would change verdicts in silence
            if probe_names.package_of(name) == package:
                probe_names.resolve(name)
    patching.install_under_every_name(found)
