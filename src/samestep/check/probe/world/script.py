"""Runs a script or a notebook as Python would, but with loops that can be cut short."""

import ast
import builtins
import importlib.machinery
import importlib.util
import itertools
import linecache
import os
import runpy
import sys
import types
from pathlib import Path
from typing import Any

from samestep.check.probe import places, state
from samestep.check.probe.watch import arrays
from samestep.check.probe.world import pacing
from samestep.compat import optional_imports, patching

_HELPERS = {
    "__samestep_for__": pacing.paced,
    "__samestep_enter__": pacing.enter_while,
    "__samestep_while__": pacing.another_turn,
    "__samestep_after__": arrays.after_statement,
}
_PROMPTS = 3

_numbers = itertools.count()
_prompts = itertools.count()


class NobodyThere(BaseException):
    """The script keeps asking for input, so it has done all that it can do alone."""


class _Instrument(ast.NodeTransformer):
    """AutoGraph reads a function's source again, so traced code never contains these calls."""

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        node.iter = _call("for", node.iter, node.iter)
        return node

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        if not node.is_async:
            node.iter = _call("for", node.iter, node.iter)
        return node

    def visit_While(self, node: ast.While) -> list[ast.AST]:
        self.generic_visit(node)
        loop = ast.Constant(next(_numbers))
        both = ast.BoolOp(ast.And(), [_call("while", node.test, loop), node.test])
        node.test = ast.copy_location(both, node.test)
        return [ast.copy_location(ast.Expr(_call("enter", node.test, loop)), node), node]

    def visit_Assign(self, node: ast.stmt) -> list[ast.AST]:
        self.generic_visit(node)
        look = _call("after", node, ast.Constant(next(_numbers)), ast.Constant(node.lineno))
        return [node, ast.copy_location(ast.Expr(look), node)]

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> Any:
        """Imports are counted too, as they say how far a failing script has come."""
        return node if getattr(node, "module", "") == "__future__" else self.visit_Assign(node)

    visit_ImportFrom = visit_Import

    def visit_Expr(self, node: ast.Expr) -> Any:
        is_call = isinstance(node.value, ast.Call)
        return self.visit_Assign(node) if is_call else self.generic_visit(node)


def _call(helper: str, at: ast.AST, *arguments: ast.expr) -> ast.expr:
    name = ast.Name(f"__samestep_{helper}__", ast.Load())
    return ast.copy_location(ast.Call(name, list(arguments), []), at)


def _compile(text: str, file: str) -> types.CodeType:
    lines = [line + "\n" for line in text.split("\n")]
    linecache.cache[file] = len(text), None, lines, file
    state.evidence.sources.append(file)
    optional_imports.restore_for(text)
    tree = _Instrument().visit(ast.parse(text, file))
    return compile(ast.fix_missing_locations(tree), file, "exec", dont_inherit=True)


def _load_module(original: Any, loader: Any, name: str) -> Any:
    if places.is_user_file(loader.path):
        return _compile(loader.get_source(name), loader.path)
    return original(loader, name)


def _sleep(original: Any, seconds: float) -> None:
    original(min(seconds, 0.001) if places.caller() else seconds)


def _prompt(original: Any, *_: Any) -> str:
    if next(_prompts) >= _PROMPTS:
        raise NobodyThere
    return ""


class _Shell:
    """What `get_ipython()` returns: it accepts anything and does nothing."""

    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: None


def run() -> None:
    vars(builtins).update(_HELPERS)
    patching.wrap(importlib.machinery.SourceFileLoader, "get_code", _load_module)
    patching.wrap(sys.modules["time"], "sleep", _sleep)
    patching.wrap(builtins, "input", _prompt)
    sys.argv = [state.job.script or state.job.module, *state.job.arguments]
    sys.dont_write_bytecode = True
    if state.job.module:
        _run_module(state.job.module)
    else:
        _run_file(Path(state.job.script))


def _run_module(name: str) -> None:
    """As `python -m` does. The module's package is the user's code, wherever it is installed."""
    sys.path.insert(0, os.getcwd())
    if spec := importlib.util.find_spec(name.partition(".")[0]):
        folders = [folder + os.sep for folder in spec.submodule_search_locations or ()]
        places.user_folders += folders or [spec.origin or name]
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _run_file(path: Path) -> None:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if path.suffix.lower() == ".ipynb":
        vars(main).update(display=print, get_ipython=_Shell)
    else:
        main.__file__ = str(path)
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    for code in [_compile(text, file) for file, text in state.job.sources.items()]:
        exec(code, vars(main))
