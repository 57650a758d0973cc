"""Enabling samestep in the processes that a script spawns, which inherit nothing but its files."""

from collections.abc import Callable
from typing import Any

from samestep.compat import patching

# Each gives a new process a dict to unpickle before it imports the script. joblib has the second.
_SPAWNERS = ("multiprocessing.spawn", "joblib.externals.loky.backend.spawn")


class _Call:
    """Unpickling it calls a function."""

    def __init__(self, function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        self._call = function, arguments

    def __reduce__(self) -> Any:
        return self._call


def call_in_each(function: Callable[..., None], arguments: Callable[[], tuple[Any, ...]]) -> None:
    """`arguments` is called in the parent, once for each child."""

    def preparation(stock: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return stock(*args, **kwargs) | {"samestep": _Call(function, arguments())}

    for name in _SPAWNERS:
        patching.after_import(
            name, lambda module: patching.wrap(module, "get_preparation_data", preparation)
        )
