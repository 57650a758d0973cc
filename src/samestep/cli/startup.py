"""Keep TensorFlow's start-up messages out of the output. No log level turns them off."""

import contextlib
import importlib
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from typing import Any

from samestep.compat import patching

_ONEDNN_NOTICE = re.compile(rb"(WARNING: All log messages before.*\n)?.* oneDNN custom oper.*\n")


def start_tensorflow() -> None:
    """Import TensorFlow and let it look for devices, in silence."""
    with _held_stderr(lambda _: b""):
        importlib.import_module("tensorflow").config.list_physical_devices()


def hide_onednn_notice() -> None:
    """For a script that imports TensorFlow itself. It is samestep that turns oneDNN on."""

    def load(original: Callable[..., Any], loader: Any, spec: ModuleSpec) -> Any:
        if not spec.name.startswith("tensorflow."):
            return original(loader, spec)
        with _held_stderr(lambda text: _ONEDNN_NOTICE.sub(b"", text)):
            return original(loader, spec)

    patching.install([(ExtensionFileLoader, "create_module", load)])


@contextlib.contextmanager
def _held_stderr(keep: Callable[[bytes], bytes]) -> Iterator[None]:
    """Collect what C++ writes to stderr, and afterwards write what `keep` leaves of it."""
    sys.stderr.flush()
    stderr = os.dup(2)
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            held.seek(0)
            os.write(2, keep(held.read()))
