"""Running a notebook's cells in order, in IPython, as Jupyter's "Run All" does."""

import os
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

from IPython.core.compilerop import CachingCompiler
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from samestep.errors import InputError
from samestep.formats import notebooks


class _Compiler(CachingCompiler):
    """Tracebacks and warnings name a cell as `train.ipynb#3`."""

    name = ""

    def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
        name, self.name = self.name, ""  # A cell magic may run more code, under IPython's name.
        return name or super().get_code_name(raw_code, transformed_code, number)


class _Shell(InteractiveShell):
    failure: BaseException | None = None

    def enable_gui(self, gui: Any = None) -> None:
        """`%matplotlib` asks for an event loop, and there is no window."""

    def showtraceback(self, *_: Any, **__: Any) -> None:
        """Also called for an error under `%%capture`, which does not pass it on."""
        self.failure = self.failure or sys.exc_info()[1]

    showsyntaxerror = showindentationerror = showtraceback


def run(path: Path) -> None:
    """Stop at the first error, and raise it."""
    cells = notebooks.code_cells(path := path.absolute())
    os.chdir(path.parent)
    os.environ.setdefault("MPLBACKEND", "Agg")
    warnings.filterwarnings("ignore", "To exit: use")  # IPython's answer to `sys.exit`.
    with tempfile.TemporaryDirectory(prefix="samestep-") as profile:
        shell = _Shell.instance(
            ipython_dir=profile,
            compiler_class=_Compiler,
            colors="nocolor",
            config=Config(HistoryManager={"enabled": False}),
        )
        shell.register_magic_function(lambda line: None, magic_name="tensorflow_version")  # Colab's
        for number, cell in cells.items():
            shell.compile.name = f"{path}#{number}"
            result = shell.run_cell(cell, store_history=True)
            error = shell.failure or result.error_before_exec or result.error_in_exec
            if isinstance(error, UsageError):
                raise InputError(f"{path.name}, cell {number}: {error}") from None
            if error is not None:
                raise error
