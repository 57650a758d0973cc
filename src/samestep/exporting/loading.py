"""Load a model's file with the Keras that wrote it, and with the user's own layers."""

import contextlib
import importlib.util
import inspect
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from samestep.compat import keras_files
from samestep.errors import InputError
from samestep.exporting import definitions
from samestep.formats.model_files import ModelFile, walk

_ACTIVATIONS = (
    *("relu", "relu6", "leaky_relu", "elu", "selu", "gelu", "silu", "sigmoid", "tanh"),
    *("softmax", "log_softmax", "softplus", "softsign"),
)
_NOT_FOUND = re.compile(
    r"(?:Could not locate \w+|Unknown [\w ]+:|Cannot deserialize object of type|"
    r"Could not interpret [\w ]+:) ['`]?([\w>.]*\w)"
)


def load(file: ModelFile, modules: Sequence[str], *, compiled: bool = False) -> Any:
    """The only code that runs is Keras's, and that of the `modules` which the user named."""
    loader: Any = _keras_2_loader(file) if file.is_keras_2 else keras_files
    custom: dict[str, Any] = {}
    with loader.as_keras() if file.is_keras_2 else contextlib.nullcontext():
        for module in modules:
            custom |= definitions.custom_objects(module, file.names(compiled=compiled))
    mending = keras_files.mending_configs(custom.values(), _with_lost_arguments)
    try:
        with mending, _without_notes_on_training():
            return loader.load_model(file.path, _tf_activations(file) | custom, compiled=compiled)
    except Exception as error:  # A damaged file, or the user's own layer, can raise anything.
        raise InputError(_explanation(file, error, modules)) from None


def built_inputs(file: ModelFile) -> Any:
    """The specs that a subclassed model was built for, if it says so. Their type is not stored."""

    def specs(shape: Any) -> Any:
        if isinstance(shape, dict) and shape.get("class_name") == "__tuple__":
            return specs(shape["config"]["value"])
        if isinstance(shape, dict):
            return {name: specs(inner) for name, inner in shape.items()}
        if any(isinstance(size, list | dict) for size in shape):
            return tuple(map(specs, shape))
        return tf.TensorSpec([None, *shape[1:]], tf.float32)

    shape = (file.config.get("build_config") or {}).get("input_shape")
    return specs(shape) if shape else None


def _tf_activations(file: ModelFile) -> dict[str, Any]:
    """Keras saves `activation=tf.nn.relu`, but cannot find that function again."""
    functions = {f.__name__: f for f in (getattr(tf.nn, name) for name in _ACTIVATIONS)}
    stored = {
        str(value.get("config"))
        for value in walk(file.config)
        if isinstance(value, dict) and str(value.get("module")).startswith("tensorflow.")
    }
    # Older versions store only the name, which must go on meaning Keras's own if it has one.
    return {
        name: function
        for name, function in functions.items()
        if name in stored or not hasattr(keras.activations, name)
    }


def _with_lost_arguments(kind: Any, config: dict[str, Any]) -> dict[str, Any]:
    """For a Model with no get_config, Keras 3 stores the defaults in place of the arguments."""
    if not issubclass(kind, keras.Model) or kind.get_config is not keras.Model.get_config:
        return config
    defaults = {
        name: keras.saving.serialize_keras_object(parameter.default)
        for name, parameter in inspect.signature(kind.__init__).parameters.items()
        if parameter.default is not parameter.empty and name not in keras_files.COMMON_ARGUMENTS
    }
    if defaults and all(config.get(name) == value for name, value in defaults.items()):
        return config | definitions.arguments_in_source(kind)
    return config


@contextlib.contextmanager
def _without_notes_on_training() -> Iterator[None]:
    """Keras remarks on the optimizer and the metrics of a model that will not be trained here."""
    log = logging.getLogger("absl")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
            # If such a layer really is not built, loading its weights fails.
            warnings.filterwarnings("ignore", r"`build\(\)` was called on layer")
            yield
    finally:
        log.setLevel(level)


def _keras_2_loader(file: ModelFile) -> Any:
    if importlib.util.find_spec("tf_keras") is None:
        raise InputError(
            f"{file.path} was written by Keras {file.keras_version}, which needs the package "
            "tf-keras. Run: pip install 'samestep[keras2]'"
        )
    from samestep.compat import keras2_files

    unsafe = keras2_files.unsafe_operations(walk(file.config))
    if unsafe or file.has_pickled_weights:
        what = f"calls {unsafe[0]}" if unsafe else "has pickled weights"
        raise InputError(
            f"{file.path} {what}, which is not safe to run from a file. If you trust it, load it "
            "in Python and call samestep.export."
        )
    return keras2_files


def _foreign_classes(file: ModelFile) -> list[str]:
    """The classes that the file says are from a module other than Keras's and TensorFlow's."""
    stored = (value for value in walk(file.config) if isinstance(value, dict))
    return [
        str(value["class_name"])
        for value in stored
        if {"class_name", "module"} <= value.keys()
        and not str(value["module"]).startswith(("keras", "tf_keras", "tensorflow", "builtins"))
    ]


def _explanation(file: ModelFile, error: BaseException, modules: Sequence[str]) -> str:
    causes: list[str] = []
    link: BaseException | None = error
    while link is not None:
        if isinstance(link, InputError):
            return str(link)
        causes.append(str(link))
        link = link.__cause__ or link.__context__
    text = "\n".join(reversed(causes))
    if re.search("Requested the deserialization of.{0,40}lambda", text, re.IGNORECASE):
        return (
            f"{file.path} has a Lambda layer whose Python code is stored in the file, and stored "
            "code is never run. Replace it with a subclass of Layer, or call samestep.export at "
            "the end of the script that builds the model."
        )
    foreign = [] if modules else _foreign_classes(file)
    if missing := _NOT_FOUND.findall(text) or foreign:
        name = missing[0].rpartition(">")[2]
        if "keras_hub" in text and importlib.util.find_spec("keras_hub") is None:
            return f"{file.path} holds a KerasHub model. Run: pip install 'samestep[hub]'"
        of_h5 = " If it is not yours, save the model as .keras, which holds more than .h5 can."
        of_h5 *= file.path.suffix != ".keras"
        if modules:
            return (
                f"{file.path} uses `{name}`, which {' and '.join(modules)} does not define outside "
                f"a function. Move it to the top level, or add a --module that defines it.{of_h5}"
            )
        return (
            f"{file.path} uses `{name}`, which is not part of Keras. Name the file or module that "
            f"defines it, as in --module train.py.{of_h5}"
        )
    # Keras quotes the whole config in each error, and gives the cause last.
    cause = causes[0].rpartition("Exception encountered: ")[2].strip().split("\n")[0]
    return (
        f"{file.path} cannot be loaded by Keras: {cause[:400].rstrip('.')}. Check that "
        "keras.saving.load_model opens it."
    )
