"""Lets code for Keras 2 or TensorFlow 1 run on today's TensorFlow, under `run` and `check`.

The script's own imports get the old modules' contents from where they are now, and removed names
come back with their old meaning. This module imports TensorFlow only when the script does.
"""

import builtins
import functools
import importlib
import importlib.util
import re
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from samestep.compat import patching, versions

RENAMED_STRATEGY_METHODS = {"experimental_run_v2": "run", "unwrap": "experimental_local_results"}

_KERAS = re.compile(r"(tensorflow\.(python\.|contrib\.keras\.api\.|contrib\.)?)?keras(?=\.|$)")
_AS_THEY_ARE = re.compile(r"tensorflow\.(python|core|compat|compiler|tools|lite\.python)\b")
_HOMES = ("layers", "utils", "models", "optimizers.legacy", "preprocessing.image")
_FOLDED = {  # Modules whose names have moved to their parents.
    "layers": "core convolutional pooling normalization recurrent embeddings merge noise "
    "advanced_activations wrappers",
    "utils": "np_utils vis_utils generic_utils data_utils",
    "backend": "tensorflow_backend",
}
_OPTIMIZERS = ("SGD", "RMSprop", "Adam", "Adadelta", "Adagrad", "Adamax", "Nadam")
_LOGS = {"acc": "accuracy", "val_acc": "val_accuracy"}
_NO_EXAMPLES = (
    "TensorFlow 2 has no tensorflow.examples. Load the data with tf.keras.datasets, or copy "
    "input_data.py from TensorFlow 1 to the script's folder and import it from there."
)


def keras2_package() -> str | None:
    """The name of the installed package that is Keras 2, if there is one."""
    if "tf_keras" in sys.modules or importlib.util.find_spec("tf_keras") is not None:
        return "tf_keras"
    return "keras" if versions.keras_is_version_2() else None


def redirect_imports(dialect: str, is_users: Callable[[str], bool]) -> None:
    """Only the `import` statements of the user's own files are redirected."""

    def importing(
        stock: Any,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Any = (),
        level: int = 0,
    ) -> Any:
        if not level and name.partition(".")[0] in ("keras", "tensorflow"):
            frame: Any = sys._getframe(1)
            while frame.f_code.co_filename == patching.__file__:
                frame = frame.f_back
            file, in_main = frame.f_code.co_filename, frame.f_globals.get("__name__") == "__main__"
            is_script = in_main if file.startswith("<") else is_users(file)
            if is_script and (old := _old(name, fromlist, dialect)):
                return old
        return stock(name, globals, locals, fromlist, level)

    patching.wrap(builtins, "__import__", importing)


def _old(name: str, wanted: Sequence[str] | None, dialect: str) -> Any:
    """What `__import__` should return, or None if the module is as it was."""
    prefix, parts = _KERAS.match(name), name.split(".")[1:]
    if parts[:1] == ["examples"]:
        raise ImportError(_NO_EXAMPLES, name=name)
    if prefix and keras2_package() and (wanted or not prefix[1]):
        root = _keras(dialect)
        return _from_keras(root, name[prefix.end() :].split(".")[1:], wanted) if wanted else root
    if not name.startswith("tensorflow"):
        return None
    root = importlib.import_module("tensorflow")
    root = root.compat.v1 if dialect == "tf1" else root
    if parts == ["python"] and "keras" in (wanted or ()) and keras2_package():
        others = [member for member in wanted or () if member != "keras"]
        found = vars(importlib.__import__(name, fromlist=others))
        return types.SimpleNamespace(**found | {"keras": _keras(dialect)})
    if _AS_THEY_ARE.match(name) or not (prefix or dialect == "tf1"):
        importlib.import_module(name)
        return None if wanted else root
    try:
        module = functools.reduce(getattr, parts, root)
    except AttributeError as error:
        if prefix and not wanted:
            return root
        raise ModuleNotFoundError(str(error), name=name) from None
    if parts[:1] == ["contrib"]:  # Python would replace the error that names what is missing.
        for member in set(wanted or ()) - {"*"}:
            try:
                getattr(module, member)
            except AttributeError as error:
                raise ImportError(str(error), name=name) from None
    return module if wanted else root


def _keras(dialect: str) -> Any:
    package = importlib.import_module(keras2_package() or "")
    return (
        importlib.import_module(f"{package.__name__}.api._v1.keras")
        if dialect == "tf1"
        else package
    )


def _from_keras(root: Any, parts: list[str], wanted: Sequence[str]) -> Any:
    paths = [".".join(parts[:length]) for length in range(len(parts), -1, -1)]
    found = [module for path in (*paths, *_HOMES) if (module := _find(root, path)) is not None]
    if "*" in wanted:
        return found[0]
    members = {}
    for member in wanted:
        home = next((module for module in found if hasattr(module, member)), None)
        if home is None:
            name = ".".join(["keras", *parts])
            raise ImportError(f"cannot import name {member!r} from {name!r} on Keras 2")
        members[member] = getattr(home, member)
    return types.SimpleNamespace(**members)


def _find(root: Any, path: str) -> Any:
    try:
        return functools.reduce(getattr, filter(None, path.split(".")), root)
    except AttributeError:
        return None


def keras_modules(dialect: str) -> list[Any]:
    """Keras 2 under each of the names by which a script can reach it."""
    import tensorflow as tf

    return [_keras(""), _keras(dialect), tf.keras] if keras2_package() else []


def restore_removed_names(dialect: str) -> None:
    """Call it before the script has used TensorFlow."""
    import numpy as np
    import tensorflow as tf
    from tensorflow.python.util import deprecation

    from samestep.compat import contrib

    for kind in (int, float, complex, object, str):
        vars(np).setdefault(kind.__name__, kind)
    for strategy in (tf.distribute.Strategy, tf.compat.v1.distribute.Strategy):
        for old, new in RENAMED_STRATEGY_METHODS.items():
            setattr(strategy, old, getattr(strategy, new))
    if dialect == "tf1":
        with deprecation.silence():
            tf.compat.v1.disable_v2_behavior()
        patching.wrap(tf.compat.v1, "enable_eager_execution", _enable_eager_execution)
        tf.compat.v1.contrib = contrib.package()
        for name in ("python", "core"):
            setattr(tf.compat.v1, name, sys.modules[f"tensorflow.{name}"])
        vars(builtins)["xrange"] = range  # Much of this code was written for Python 2.
    if modules := keras_modules(dialect):
        _restore_keras_names(modules)


def _enable_eager_execution(stock: Any, *args: Any, **kwargs: Any) -> None:
    """It refuses once there is a default graph, and setting a seed makes an empty one."""
    from tensorflow.python.framework import ops, random_seed

    stack = ops._default_graph_stack
    graph = stack._global_default_graph
    if graph is None or graph.get_operations():
        return stock(*args, **kwargs)
    stack._global_default_graph = None
    stock(*args, **kwargs)
    return random_seed.set_random_seed(graph.seed)


def around_keras_steps_in_a_session(override: patching.Override) -> None:
    """In graph mode, Keras 2 does not call `Session.run`."""
    from samestep.compat import models

    patching.after_import(
        f"{models.keras_2_name()}.src.backend",
        lambda backend: patching.install([(backend.GraphExecutionFunction, "__call__", override)]),
    )


def default_session_config() -> Any:
    """What a `Session` uses when it is given no `config`."""
    from tensorflow.python.eager import context

    return context.context().config


def _restore_keras_names(modules: list[Any]) -> None:
    def predict_classes(model: Any, *args: Any, **kwargs: Any) -> Any:
        scores = model.predict(*args, **kwargs)
        return scores.argmax(-1) if scores.shape[-1] > 1 else (scores > 0.5).astype("int32")

    def export_saved_model(
        model: Any, saved_model_path: Any, custom_objects: Any = None, serving_only: bool = False
    ) -> None:
        model.save(saved_model_path, include_optimizer=False, save_format="tf")

    def load_from_saved_model(saved_model_path: Any, custom_objects: Any = None) -> Any:
        return keras.models.load_model(saved_model_path, custom_objects, compile=False)

    def begin_history(stock: Any, callback: Any, *args: Any, **kwargs: Any) -> None:
        stock(callback, *args, **kwargs)
        callback.history = _History(callback.history)

    keras = modules[0]
    keras.Sequential.predict_classes = predict_classes
    keras.Sequential.predict_proba = keras.Sequential.predict
    patching.wrap(keras.callbacks.History, "on_train_begin", begin_history)
    for root in modules:
        for parent, names in _FOLDED.items():
            for name in names.split():
                setattr(getattr(root, parent), name, getattr(root, parent))
        # It split each batch and joined the outputs, which is what one device computes.
        root.utils.multi_gpu_model = lambda model, *args, **kwargs: model
        root.experimental.export_saved_model = export_saved_model
        root.experimental.load_from_saved_model = load_from_saved_model
        root.__version__ = keras.__version__
    for name in _OPTIMIZERS:
        _accept_old_arguments(
            *(getattr(home, name) for home in (keras.optimizers, keras.optimizers.legacy))
        )
    # TensorFlow's own `tf.layers` look for these where tf_keras no longer has them.
    for name in ("legacy_tf_layers", "legacy_tf_layers.normalization"):
        module = importlib.import_module(f"{keras.__name__}.src.{name}")
        sys.modules.setdefault(f"{keras.__name__}.{name}", module)


class _History(dict[str, Any]):
    """Before Keras 2.3, accuracy was logged as "acc". It is stored as a plain dict."""

    def __missing__(self, name: str) -> Any:
        if _LOGS.get(name) not in self:
            raise KeyError(name)
        return self[_LOGS[name]]

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def _accept_old_arguments(optimizer: Any, legacy: Any) -> None:
    """Since Keras 2.11 an optimizer ignores `lr` and refuses `decay`. The legacy one has both."""

    def new(stock: Any, kind: Any, *args: Any, **kwargs: Any) -> Any:
        is_old = {"lr", "decay", "schedule_decay"} & kwargs.keys() or kwargs.get(
            "epsilon", 0
        ) is None
        return legacy(*args, **kwargs) if is_old and kind is optimizer else stock(kind)

    patching.wrap(optimizer, "__new__", new)
