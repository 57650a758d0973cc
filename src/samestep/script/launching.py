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

from samestep import callers
from samestep.cluster import topology
from samestep.compat import older_apis, patching
from samestep.errors import InputError, SamestepError
from samestep.runs import seeds
from samestep.script import chief, children, dialects
from samestep.script.counts import counts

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
    script: str,
    arguments: Sequence[str],
    options: Mapping[str, Any],
    *,
    as_module: bool,
    dialect: str = "",
) -> int:
    """Return the script's exit code. `options` are those of `samestep.enable`.

    With no `dialect`, a script that fails as it is may be started again as "keras2" or "tf1" code.
    This process is then replaced by one with the same command line.
    """
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.getcwd() if as_module else str(Path(script).resolve().parent))
    if as_module and importlib.util.find_spec(script.partition(".")[0]) is None:
        raise InputError(f"There is no module named {script}. Run it from the project's folder.")
    if not as_module and not Path(script).exists():
        raise InputError(f"{script} does not exist. Give the path of a script or a notebook.")
    options = {**options, "directory": options["directory"] and options["directory"].absolute()}
    chief.write_files_once()
    attempt = dialects.Try(dialect, options["directory"])
    _enable_on_import(options, attempt.dialect)
    try:
        if as_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        elif script.lower().endswith(".ipynb"):
            importlib.import_module("samestep.script.notebooks").run(Path(script))
        else:
            runpy.run_path(script, run_name="__main__")
    except SamestepError:
        raise
    except KeyboardInterrupt as error:
        sys.stderr.write(_traceback(error))
        return 130
    except Exception as error:
        sys.stderr.write(attempt.fail(error, _traceback(error), counts.trained))
        return 1
    finally:
        if "samestep.script.enabling" not in sys.modules and counts.trained:  # In children alone.
            print(f"samestep: {counts.summary(1)}", file=sys.stderr)
    return 0


def _enable_on_import(options: Mapping[str, Any], dialect: str) -> None:
    def enable() -> None:
        if dialect:
            older_apis.restore_removed_names(dialect)
        if dialect == "tf1":
            importlib.import_module("samestep.compat.channels_first").allow_without_a_gpu()
        importlib.import_module("samestep.script.enabling").enable(**options)

    if dialect:
        if older_apis.keras2_package() == "tf_keras":
            os.environ["TF_USE_LEGACY_KERAS"] = "1"
        older_apis.redirect_imports(dialect, callers.is_users)
    patching.after_first_import(_FRAMEWORKS, enable)
    if len(topology.from_environment().addresses) == 1:  # A child cannot join the workers.
        children.call_in_each(_begin_child, lambda: _for_a_child(options, dialect))


def _for_a_child(options: Mapping[str, Any], dialect: str) -> tuple[Any, ...]:
    """Each child gets a seed of its own."""
    own = seeds.choose(options["directory"], options.get("seed"), options.get("fresh", False))
    is_kept = options["directory"] is not None
    options = {**options, "directory": None, "seed": own and own.draw()}
    return options, dialect, counts.share(), is_kept


def _begin_child(options: Mapping[str, Any], dialect: str, folder: str, is_kept: bool) -> None:
    counts.begin_as_child(folder, unsaved=is_kept)
    if own := seeds.choose(None, options["seed"], options.get("fresh", False)):
        own.install()
    _enable_on_import(options, dialect)


def _traceback(error: BaseException) -> str:
    """As Python prints it, without samestep's own frames."""
    described = traceback.TracebackException.from_exception(error)
    link: Any = described
    while link is not None:
        link.stack[:] = [frame for frame in link.stack if not _is_ours(frame.filename)]
        link = link.__cause__ or link.__context__
    return "".join(described.format())


def _is_ours(file: str) -> bool:
    """Or of what runs and imports the script for samestep."""
    helpers = os.path.join("IPython", "core"), os.path.join("wrapt", "importer")
    frozen = "<frozen runpy>", "<frozen importlib"
    return file.startswith((_OUR_FOLDER, *frozen)) or any(one in file for one in helpers)
