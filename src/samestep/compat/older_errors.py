"""How code for Keras 2 or TensorFlow 1 fails on today's libraries. It imports none of them.

A dialect is what a script is run as: "" for as it is, "keras2" or "tf1".
"""

import functools
import importlib.util
import re
import sys
import traceback
from pathlib import Path

from samestep.compat import versions
from samestep.compat.older_apis import RENAMED_STRATEGY_METHODS

_NEVER = (SyntaxError, NameError, SystemExit, KeyboardInterrupt, FileNotFoundError, MemoryError)
_KERAS = ("keras.", "tf_keras.")
_RESTORED = {"predict_classes", "predict_proba", "np_utils", "multi_gpu_model"}
_RESTORED |= {"export_saved_model", "load_from_saved_model"}
_ONLY_IN_TF1 = re.compile(
    "(supported|compatible|work) (with|when) eager execution"
    "|'int' object has no attribute 'value'"
    r"|tensorflow\.(contrib|examples)"
    "|keras.*'(get_session|set_session|tensorflow_backend|CuDNNLSTM|CuDNNGRU)'"
)
_MISSING = (
    r"module '(?P<of>tensorflow[\w.]*)' has no attribute '(?P<name>\w+)'",
    r"name '(?P<name>\w+)' from '(?P<of>tensorflow[\w.]*)'",
    r"No module named '(?P<of>tensorflow[\w.]*)\.(?P<name>\w+)'",
)
_REFUSED_BY_KERAS_3 = re.compile(
    r"Keras 3|(filepath|filename|file format).*\.(keras|weights\.h5)|no longer supported"
    "|Could not (locate|deserialize)",
    re.IGNORECASE | re.DOTALL,
)


def dialect_after(error: BaseException, dialect: str, *, or_maybe: bool) -> str:
    """The dialect in which the script might get past this error, if there is one left to try.

    Keras 3 rejects Keras 2 code in too many ways to list. With `or_maybe`, Keras 2 is tried for
    an error that is not known to be one of them.
    """
    if dialect == "tf1" or isinstance(error, _NEVER):
        return ""
    if _is_from_tf1(error):
        return "tf1"
    return "keras2" if not dialect and (or_maybe or _is_from_keras2(error)) else ""


def involves_keras(error: BaseException) -> bool:
    return _is_about_keras(error) or _is_from_keras2(error)


def involves_keras_3(error: BaseException) -> bool:
    """False for an error of Keras 2 itself, which another try on Keras 2 would raise again."""
    return involves_keras(error) and not _is_on_keras2(error)


def _is_on_keras2(error: BaseException) -> bool:
    """A script that gives tf_keras an object of Keras 3 is not."""
    packages = {name.partition(".")[0] for name in _modules(error)}
    has_keras_3 = "keras" in packages or re.search(r"\bkeras\.src\b", str(error))
    return versions.keras_is_version_2() or ("tf_keras" in packages and not has_keras_3)


def _is_from_tf1(error: BaseException) -> bool:
    if "tensorflow" not in sys.modules:
        return False
    v1, text = sys.modules["tensorflow"].compat.v1, str(error)
    if "Dataset' object" in text and hasattr(v1.data.Dataset, getattr(error, "name", None) or ""):
        return True
    if _ONLY_IN_TF1.search(text):
        return True
    missing = next(filter(None, (re.search(pattern, text) for pattern in _MISSING)), None)
    if not missing or ".keras" in f"{missing['of']}.{missing['name']}" or "compat.v1" in text:
        return False
    path = missing["of"].removeprefix("tensorflow._api.v2").removeprefix("tensorflow").split(".")
    try:
        functools.reduce(getattr, [*path[1:], missing["name"]], v1)
    except AttributeError as other:
        return missing["name"] == "contrib" or "Keras 3" in str(other)
    return True


def _is_from_keras2(error: BaseException) -> bool:
    text = str(error)
    if isinstance(error, ImportError):
        return bool(re.search(r"'(tensorflow\.(python\.)?)?keras[.']", text))
    if isinstance(error, KeyError):
        return error.args in (("acc",), ("val_acc",), ("lr",)) and "keras" in sys.modules
    if getattr(error, "name", None) in RENAMED_STRATEGY_METHODS:
        return True
    if isinstance(error, AttributeError):
        return _is_about_keras(error) and _keras2_knows(re.findall(r"attribute '(\w+)'", text))
    if re.search("unexpected keyword|not recognized|Unrecognized keyword", text):
        return _is_about_keras(error) and _keras2_knows(re.findall(r"'(\w+)'(?=:|$|\. )", text))
    if not isinstance(error, ValueError | TypeError | NotImplementedError):
        return False
    if "is deprecated" in text:  # Today's Keras 2 says so too, of arguments that are restored.
        return True
    return bool(_REFUSED_BY_KERAS_3.search(text)) and not _is_on_keras2(error)


def _is_about_keras(error: BaseException) -> bool:
    return any(name.startswith(_KERAS) for name in _modules(error)) or "keras" in str(error).lower()


def _modules(error: BaseException) -> list[str]:
    """A wrong attribute or argument is raised in the script's own frame."""
    modules = [
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    if isinstance(error, AttributeError):
        modules += [kind.__module__ for kind in type(error.obj).__mro__]
    elif isinstance(error, TypeError) and (called := re.match(r"(\w+)[\w.]*\(\) ", str(error))):
        loaded = [(name, one) for name, one in list(sys.modules.items()) if name.startswith(_KERAS)]
        modules += [name for name, one in loaded if called[1] in getattr(one, "__dict__", ())]
    return list(map(str, modules))


def _keras2_knows(names: list[str]) -> bool:
    """False for a slip of the pen, which no version has. It reads the source, and imports none."""
    spec = importlib.util.find_spec("tf_keras")
    if spec is None or not spec.origin or not (unknown := set(names) - _RESTORED):
        return True
    for file in Path(spec.origin).parent.rglob("*.py"):
        unknown -= set(re.findall(r"\w+", file.read_text("utf-8")))
        if not unknown:
            return True
    return False
