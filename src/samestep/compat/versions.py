"""The versions of TensorFlow and Keras that samestep is tested on. Imports neither of them."""

import contextlib
import functools
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from importlib import metadata

from samestep.errors import SamestepError, SamestepWarning

# The oldest and the newest tested release of each library, as (major, minor).
TESTED = {"TensorFlow": ((2, 15), (2, 22)), "Keras": ((2, 15), (3, 16))}
_RECENT_KERAS = 3, 13  # From here on, samestep knows Keras 3's private names.

_DISTRIBUTIONS = {
    "TensorFlow": ("tensorflow", "tensorflow-cpu", "tf-nightly"),
    "Keras": ("keras", "keras-nightly"),
}


def installed(library: str) -> str | None:
    """The version of "TensorFlow" or "Keras" in this environment, or None if it is absent."""
    if version := getattr(sys.modules.get(library.lower()), "__version__", None):
        return str(version)
    for distribution in _DISTRIBUTIONS[library]:
        with contextlib.suppress(metadata.PackageNotFoundError):
            return metadata.version(distribution)
    return None


def release(version: str) -> tuple[int, ...]:
    """The major and minor numbers of a version: (2, 21) for "2.21.0rc1"."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


@functools.cache
def keras_is_version_2() -> bool:
    """Whether `import keras` gives Keras 2, as it does beside TensorFlow 2.15."""
    return release(installed("Keras") or "3") < (3,)


def keras_is_recent() -> bool:
    """With an older Keras 3, its steps are spread as any `tf.function` is."""
    return release(installed("Keras") or "") >= _RECENT_KERAS


def require_recent_keras(what: str) -> None:
    if not keras_is_recent():
        raise SamestepError(
            f"{what} needs Keras 3.13 or newer, and so TensorFlow 2.16 or newer, but this "
            f"environment has Keras {installed('Keras')}."
        )


def tested_versions() -> str:
    """The tested ranges in words: "TensorFlow 2.15 to 2.22 with Keras 2.15 to 3.16"."""
    return " with ".join(
        f"{library} {oldest[0]}.{oldest[1]} to {newest[0]}.{newest[1]}"
        for library, (oldest, newest) in TESTED.items()
    )


def untested(found: Mapping[str, str | None]) -> str:
    """What to say about the libraries that are newer than any tested version; "" if none is."""
    newer = [
        f"{library} {version}"
        for library, (_, newest) in TESTED.items()
        if (version := found.get(library)) and release(version) > newest
    ]
    if not newer:
        return ""
    return (
        f"samestep has not been tested on {' and '.join(newer)}, and will try to go on. "
        f"It is tested on {tested_versions()}."
    )


@functools.cache
def warn_if_untested() -> None:
    """Warns, once in a process, if TensorFlow or Keras is newer than any tested version."""
    if message := untested({library: installed(library) for library in TESTED}):
        warnings.warn(message, SamestepWarning, stacklevel=2)


@contextlib.contextmanager
def private_names(working: str = "") -> Iterator[None]:
    """Turns a failed lookup of a private name into an error that says which versions work."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        found = " and ".join(f"{name} {installed(name) or '(not installed)'}" for name in TESTED)
        raise SamestepError(
            f"samestep needs something that is missing from {found}: {error}. "
            f"Install versions that work: {working or tested_versions()}."
        ) from error
