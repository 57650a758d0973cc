"""On several workers a script's files are written once, and Keras's saves by the chief alone."""

import atexit
import os
import subprocess
import tempfile
import time
from typing import Any

from samestep.cluster import handshake, topology
from samestep.compat import patching, probe_names, versions
from samestep.compat.patching import Override
from samestep.overlay import isolation, view
from samestep.script import file_roles

_TEMPORARY = ("mkstemp", "mkdtemp", "NamedTemporaryFile", "TemporaryFile")
_files: file_roles.Member | None = None


def write_files_once() -> None:
    """Every worker calls it, and waits for the others. It does not import TensorFlow."""
    global _files
    layout = topology.from_environment()
    if _files is not None or len(layout.addresses) == 1:
        return
    role = file_roles.Worker if layout.rank else file_roles.Chief
    files = _files = role(handshake.connect(layout))
    atexit.register(close)
    isolation.install(files)
    patching.install_under_every_name((tempfile, name, _for("temporary")) for name in _TEMPORARY)
    patching.wrap(subprocess.Popen, "__init__", files.start_program)
    patching.wrap(os, "system", files.start_program)
    if isinstance(files, file_roles.Chief):
        patching.install_under_every_name([(time, "sleep", files.sleep)])
    else:
        for package in ("tensorflow", "keras", "tf_keras"):
            patching.after_import(package, _leave_to_the_chief)


def close() -> None:
    if _files is not None:
        _files.close()


def _for(purpose: str) -> Override:
    def override(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        with view.purpose(purpose):
            return stock(*args, **kwargs)

    return override


def _leave_to_the_chief(package: Any) -> None:
    names = probe_names.applicable(probe_names.SAVERS)
    own = [name for name in names if probe_names.package_of(name) == package.__name__]
    with versions.private_names():
        savers = [(*probe_names.resolve(name), _for("saving")) for name in own]
    patching.install_under_every_name(savers)
    if package.__name__ != "tensorflow":
        patching.install([(package.callbacks.CallbackList, "__init__", _without_progress_bar)])


def _without_progress_bar(
    stock: Any, self: Any, callbacks: Any = None, *args: Any, **kwargs: Any
) -> None:
    stock(self, callbacks, *args, **kwargs)
    self.callbacks = [one for one in self.callbacks if type(one).__name__ != "ProgbarLogger"]
