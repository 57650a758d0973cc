"""Running a script as `python` would, with samestep enabled once the script imports TensorFlow.

Until then the script can set the environment variables that TensorFlow and Keras read on import.
"""

import importlib
import importlib.util
import os
import runpy
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from samestep.compat import patching
from samestep.errors import InputError, SamestepError
from samestep.script import chief

_OUR_FOLDER = str(Path(__file__).parents[1]) + os.sep
# samestep's own two doors import TensorFlow too, and must be whole before they are used.
_FRAMEWORKS = (
    "tensorflow",
    "keras",
    "tf_keras",
    "samestep.script.enabling",
    "samestep.trainer.trainer",
)


def run(
    script: str, arguments: Sequence[str], options: Mapping[str, Any], *, as_module: bool
) -> int:
    """Return the script's exit code. `options` are those of `samestep.enable`."""
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.getcwd() if as_module else str(Path(script).resolve().parent))
    if as_module and importlib.util.find_spec(script.partition(".")[0]) is None:
        raise InputError(f"There is no module named {script}. Run it from the project's folder.")
    if not as_module and not Path(script).exists():
        raise InputError(f"{script} does not exist. Give the path of a Python script.")
    if script.endswith(".ipynb"):
        raise InputError(f"{script} is a notebook. In its first cell, call samestep.enable().")
    options = {**options, "directory": options["directory"] and options["directory"].absolute()}
    chief.write_files_once(options["directory"])
    patching.after_first_import(
        _FRAMEWORKS, lambda: importlib.import_module("samestep.script.enabling").enable(**options)
    )
    try:
        if as_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(script, run_name="__main__")
    except SamestepError:
        raise
    except KeyboardInterrupt as error:
        _print_traceback(error)
        return 130
    except Exception as error:
        _print_traceback(error)
        return 1
    return 0


def _print_traceback(error: BaseException) -> None:
    """As Python prints it, without samestep's own frames."""
    described = traceback.TracebackException.from_exception(error)
    link: Any = described
    while link is not None:
        ours = (_OUR_FOLDER, "<frozen runpy>")
        link.stack[:] = [frame for frame in link.stack if not frame.filename.startswith(ours)]
        link = link.__cause__ or link.__context__
    sys.stderr.writelines(described.format())
