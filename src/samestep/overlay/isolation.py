"""Running a script away from the user's files."""

import contextlib
import os
import shutil
import sys
import tempfile

from samestep.compat import patching, versions
from samestep.overlay import fsspec_files, landlock, python_files
from samestep.overlay.view import Overlay, Quietly


def install(overlay: Overlay, quietly: Quietly = contextlib.nullcontext) -> None:
    """Send this process's file access through the overlay, for good. It imports no library."""

    def in_tensorflow(_: object) -> None:
        with versions.private_names():
            from samestep.overlay import tensorflow_files

            tensorflow_files.install(overlay, quietly)

    tempfile.gettempdir()  # It finds out by writing a file.
    python_files.install(overlay)
    patching.after_import("tensorflow", in_tensorflow)
    fsspec_files.install(overlay)


def isolate(scratch: str, own: str = "", quietly: Quietly = contextlib.nullcontext) -> None:
    """From now on this process changes no file of the user's, but sees its own writes.

    They go to the folder `scratch`, which the caller removes. Only in the folder `own`, which holds
    `scratch` or by default is it, are paths used as they are.
    """
    scratch, own = os.path.realpath(scratch), os.path.realpath(own or scratch)
    for folder in ("files", "tmp"):
        shutil.rmtree(
            path := os.path.join(scratch, folder), ignore_errors=True
        )  # An earlier try's.
        os.mkdir(path)
    os.environ["TMPDIR"] = tempfile.tempdir = os.path.join(scratch, "tmp")
    sys.dont_write_bytecode = True
    landlock.allow_writes_only_in([own, "/dev", "/proc"])
    install(Overlay(os.path.join(scratch, "files"), [own]), quietly)
