"""Get the classes and functions of a custom layer from the module that the user names.

An ordinary module is imported. A training script cannot be, since it would train again and write
over its results. Of a script, only the definitions that the model needs are run.
"""

import ast
import importlib
import importlib.util
import inspect
import os
import symtable
import sys
import tokenize
import traceback
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from samestep.errors import InputError

_DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_IMPORTS = (ast.Import, ast.ImportFrom)
# Functions whose result is the same in every run, given the same arguments.
_CONSTANT_CALLS = frozenset(
    {"int", "float", "str", "len", "range", "tuple", "list", "dict", "min", "max", "sum", "round"}
    | {"constant", "array", "asarray", "arange", "zeros", "ones", "eye", "sqrt", "log", "exp"}
    | {"float32", "float64", "TypeVar", "getLogger"}
)
_SETTINGS_OF_A_RUN = frozenset({"argv", "environ", "FLAGS"})
_TRAINING_CALLS = frozenset({"fit", "fit_generator", "train", "main", "parse_args"})


def custom_objects(module: str, wanted: set[str]) -> dict[str, Any]:
    """Those of the `wanted` names that `module` defines. It is a module's name or a .py file."""
    try:
        names = _run(module, wanted)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        cause = traceback.format_exception_only(error)[-1].strip()
        raise InputError(
            f"--module {module} cannot be loaded: {cause}. Give a .py file, or the name of a "
            "module that Python can import from this folder."
        ) from None
    return {name: names[name] for name in wanted & names.keys() if _is_users(names[name])}


def arguments_in_source(kind: type) -> dict[str, Any]:
    """The arguments with which the class's own file calls it, if they are plain constants."""
    file = inspect.getfile(kind.__init__)  # type: ignore[misc]
    with tokenize.open(file) as source:
        nodes = list(ast.walk(ast.parse(source.read(), file)))
    calls = [n for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func) == kind.__name__]

    def value(node: ast.expr) -> Any:
        """A literal, or a name that is given one in a single place."""
        if isinstance(node, ast.Name):
            (setter,) = [n for n in nodes if _binds(n, node.id)]
            (node,) = [n.value for n in nodes if isinstance(n, ast.Assign) and setter in n.targets]
        return ast.literal_eval(node)

    try:
        parameters = list(inspect.signature(kind.__init__).parameters)[1:]  # type: ignore[misc]
        first, *others = (
            dict(zip(parameters, map(value, call.args), strict=False))
            | {str(keyword.arg): value(keyword.value) for keyword in call.keywords}
            for call in calls
        )
        if "None" not in first and all(other == first for other in others):
            return first
    except ValueError:
        pass
    raise InputError(
        f"Keras did not save the arguments of `{kind.__name__}`, a Model with no get_config, and "
        f"{file} does not show them as constants. Give it a get_config that returns them, and save "
        "the model again."
    )


def _binds(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.Name):
        return node.id == name and isinstance(node.ctx, ast.Store)
    return isinstance(node, ast.arg) and node.arg == name


def _is_users(value: Any) -> bool:
    """A model's file must not reach `system` or `get_file` through a module that imports them."""
    package = str(getattr(value, "__module__", "")).partition(".")[0]
    stock = {*sys.stdlib_module_names, "keras", "tf_keras", "tensorflow", "numpy", "None"}
    return callable(value) and package not in stock


def _run(module: str, wanted: set[str]) -> dict[str, Any]:
    is_file = module.endswith(".py")
    sys.path.insert(0, str(Path(module).resolve().parent) if is_file else os.getcwd())
    importlib.invalidate_caches()
    if is_file:
        name = Path(module).stem
        spec = importlib.util.spec_from_file_location(name, Path(module).resolve())
    else:
        name, spec = module, importlib.util.find_spec(module)
    if spec is None or not str(spec.origin).endswith(".py"):
        return vars(importlib.import_module(name))
    with tokenize.open(file := str(spec.origin)) as source:
        tree = ast.parse(source.read(), file)
    is_script = any(map(_does_work, tree.body)) and not spec.submodule_search_locations
    if not is_script and (not is_file or _is_found_by_name(name, file)):
        return vars(importlib.import_module(name))

    loaded = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(name, loaded)
    future = [node for node in tree.body if getattr(node, "module", "") == "__future__"]
    statements = _needed(tree, wanted, file) if is_script else tree.body
    body = [*future, *(node for node in statements if node not in future)]
    exec(compile(ast.Module(body, []), file, "exec"), vars(loaded))
    return vars(loaded)


def _is_found_by_name(name: str, file: str) -> bool:
    spec = sys.modules[name].__spec__ if name in sys.modules else PathFinder.find_spec(name)
    return name.isidentifier() and spec is not None and spec.origin == file


def _does_work(node: ast.stmt) -> bool:
    """Whether importing would do more here than define something."""
    if isinstance(node, _DEFINITIONS) or _is_main_guard(node):
        return False
    if isinstance(node, ast.For | ast.While | ast.With):
        return True
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Call) and not _registers(node)
    inner = (child for child in ast.iter_child_nodes(node) if isinstance(child, ast.stmt))
    return bool(_called(node) & _TRAINING_CALLS) or any(map(_does_work, inner))


def _needed(tree: ast.Module, wanted: set[str], file: str) -> list[ast.stmt]:
    """The wanted definitions, and the imports, constants and definitions that they use."""
    statements = list(_top_level(tree.body))
    sets = [_names_set(node) for node in statements]
    waiting = [
        node
        for node, names in zip(statements, sets, strict=True)
        if (isinstance(node, _DEFINITIONS + _IMPORTS) and names & (wanted | {"*"}))
        or _registers(node)
    ]
    chosen = set(waiting)
    while waiting:
        for name in _names_used(user := waiting.pop()):
            setters = [node for node, names in zip(statements, sets, strict=True) if name in names]
            if any(isinstance(node, _IMPORTS) for node in setters):  # `tf.f()` does not set `tf`.
                setters = [node for node in setters if name in _names_bound(node)]
            for node in setters:
                is_fixed = isinstance(node, _IMPORTS) or _is_constant(node)
                if not is_fixed or (len(setters) > 1 and not isinstance(node, _IMPORTS)):
                    raise InputError(
                        f"{file}:{user.lineno} uses `{name}`, which line {node.lineno} computes or "
                        "changes when the script runs, so its value in training is not known. Pass "
                        "it to the layer's __init__ and get_config, or call samestep.export at the "
                        "end of the script."
                    )
            waiting += set(setters) - chosen
            chosen.update(setters)
    return [node for node in statements if node in chosen]


def _top_level(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """With those under `if __name__ == "__main__":` and `with strategy.scope():`."""
    for node in body:
        is_scope = isinstance(node, ast.With) and not any(i.optional_vars for i in node.items)
        if isinstance(node, ast.If | ast.With) and (is_scope or _is_main_guard(node)):
            yield from _top_level(node.body)
        else:
            yield node


def _is_main_guard(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)


def _registers(node: ast.stmt) -> bool:
    """Whether a statement tells Keras the name of a custom object."""
    if isinstance(node, _DEFINITIONS):
        return False
    return isinstance(node, ast.Expr | ast.Assign) and "get_custom_objects" in _called(node)


def _is_constant(node: ast.stmt) -> bool:
    if isinstance(node, _DEFINITIONS):
        return not any(isinstance(inner, ast.Global) for inner in ast.walk(node))
    words = {getattr(inner, "attr", getattr(inner, "id", "")) for inner in ast.walk(node)}
    is_plain = isinstance(node, ast.Assign | ast.AnnAssign | ast.Try | ast.If)
    return is_plain and _called(node) <= _CONSTANT_CALLS and not words & _SETTINGS_OF_A_RUN


def _called(node: ast.AST) -> set[str]:
    functions = (inner.func for inner in ast.walk(node) if isinstance(inner, ast.Call))
    return {getattr(function, "attr", getattr(function, "id", "")) for function in functions}


def _symbols(node: ast.stmt) -> Iterator[symtable.Symbol]:
    """The global names of a statement, also inside its functions."""
    tables = [top := symtable.symtable(ast.unparse(node), "", "exec")]
    while tables:
        table = tables.pop()
        yield from (symbol for symbol in table.get_symbols() if table is top or symbol.is_global())
        tables += table.get_children()


def _names_used(node: ast.stmt) -> set[str]:
    return {symbol.get_name() for symbol in _symbols(node) if symbol.is_referenced()}


def _names_bound(node: ast.stmt) -> set[str]:
    if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
        return {"*"}
    return {s.get_name() for s in _symbols(node) if s.is_assigned() or s.is_imported()}


def _names_set(node: ast.stmt) -> set[str]:
    """The names that a statement binds, or changes as `a[0] = 1` and `a.append(1)` do."""
    names = _names_bound(node)
    for inner in () if isinstance(node, _DEFINITIONS) else ast.walk(node):
        changed: Any = None
        if isinstance(inner, ast.Expr) and isinstance(inner.value, ast.Call):
            changed = getattr(inner.value.func, "value", None)
        elif isinstance(inner, ast.Attribute | ast.Subscript) and isinstance(inner.ctx, ast.Store):
            changed = inner
        while isinstance(changed, ast.Attribute | ast.Subscript):
            changed = changed.value
        names |= {changed.id} if isinstance(changed, ast.Name) else set()
    return names
