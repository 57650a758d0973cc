"""Running a script as Keras 2 or TensorFlow 1 code: when asked to, or after it has failed as it is.

So a script that plain Python runs is never switched. Which Keras `tf.keras` means is settled when
TensorFlow is imported, so each try is a new Python, in the same process.
"""

import dis
import json
import multiprocessing
import os
import sys
import traceback
from typing import Any, NoReturn

from samestep import callers
from samestep.cluster import topology
from samestep.compat import older_apis, older_errors
from samestep.errors import InputError
from samestep.script import chief
from samestep.script.undoing import Changes

_EARLIER = "SAMESTEP_EARLIER_TRY"
_NAMES = {"keras2": "Keras 2 code, on tf_keras", "tf1": "TensorFlow 1 code"}
_INSTALL = "Install it with: pip install 'samestep[keras2]'"
_MAYBE = (AttributeError, TypeError, ValueError, NotImplementedError, RuntimeError)


class Try:
    """One run of the script, in one dialect."""

    def __init__(self, asked_for: str, run_folder: object) -> None:
        if asked_for == "keras2" and not older_apis.keras2_package():
            raise InputError(f"--keras2 needs the package tf-keras. {_INSTALL}")
        self._earlier = json.loads(os.environ.pop(_EARLIER, "{}"))
        self.dialect: str = self._earlier.get("next", asked_for)
        self._is_final = bool(asked_for) or self.dialect == "tf1" or not _is_our_command()
        self._environment, self._folder = dict(os.environ), os.getcwd()
        self._changes = None if self._is_final else Changes(run_folder)

    def fail(self, error: Exception, described: str, steps: int) -> str:
        """Start the next try, or else return what to show: the failure that came furthest."""
        frames = callers.users(traceback.extract_tb(error.__traceback__))
        progress = [[steps], *([_cell(one.filename), one.lineno or 0] for one in frames)]
        # Training is done again only for an error that is known to come from the version.
        maybe = not steps and isinstance(error, _MAYBE) and older_errors.involves_keras_3(error)
        following = ""
        if not self._is_final and not _is_the_scripts_own(error):
            following = older_errors.dialect_after(error, self.dialect, or_maybe=maybe)
        wants_keras2 = following == "keras2" or (
            self.dialect and older_errors.involves_keras(error)
        )
        if wants_keras2 and not older_apis.keras2_package():
            return f"{described}samestep: Code for Keras 2 needs the package tf-keras. {_INSTALL}\n"
        came_less_far = progress < self._earlier.get("progress", [])
        if self._earlier and self.dialect == "keras2" and progress == self._earlier["progress"]:
            came_less_far = True
        failure = self._earlier if came_less_far else {"progress": progress, "text": described}
        if following:
            place = f"{os.path.basename(frames[-1].filename)}:{frames[-1].lineno}" if frames else ""
            self._start_again(failure | {"next": following}, place, error)
        if came_less_far:
            name = _NAMES[self.dialect]
            return (
                f"samestep: It came no further as {name}. As it is, it fails so:\n{failure['text']}"
            )
        return described

    def _start_again(self, state: dict[str, Any], place: str, error: Exception) -> NoReturn:
        for child in multiprocessing.active_children():
            child.terminate()
        assert self._changes is not None
        self._changes.undo()
        cause = f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0].rstrip(".")
        line = (
            f"samestep: {place or 'The script'} fails on today's TensorFlow and Keras "
            f"({cause[:120]}{'...' * (len(cause) > 120)}). Starting it again as "
            f"{_NAMES[state['next']]}; --{state['next']} does that at once."
        )
        if kept := self._changes.kept_in:
            line += f" What it had written was moved to {kept}."
        if topology.is_chief():
            print(line, file=sys.stderr)
        chief.close()
        sys.stdout.flush()
        sys.stderr.flush()
        os.chdir(self._folder)
        state["text"] = state["text"][-20_000:]  # An environment variable holds 128 KiB.
        environment = self._environment | {_EARLIER: json.dumps(state, ensure_ascii=False)}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def _cell(file: str) -> int:
    number = file.rpartition("#")[2]
    return int(number) if number.isdecimal() else 0


def _is_our_command() -> bool:
    """Another program that has called samestep is not to be started again."""
    main = sys.modules["__main__"]
    name = getattr(main.__spec__, "name", None) or os.path.basename(getattr(main, "__file__", ""))
    return name.partition(".")[0] == "samestep"


def _is_the_scripts_own(error: Exception) -> bool:
    """Whether a `raise` or `assert` of the user's raised it."""
    entry: Any = error.__traceback__
    while entry.tb_next is not None:
        entry = entry.tb_next
    code = entry.tb_frame.f_code
    is_raise = dis.opname[code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"
    return is_raise and callers.is_users(code.co_filename)
