"""What `--pretrained` names: a KerasHub preset, or a backbone in the user's `.keras` file."""

import contextlib
import importlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from samestep.compat import models
from samestep.errors import InputError, SamestepError
from samestep.recipes.run import NEEDS_HUB, load_model
from samestep.storage.files import local_path, url_scheme

_LAST_LAYERS_RATE = 1e-3
_HUBS = ("hf", "kaggle", "modelscope")


def hub() -> Any:
    try:
        return importlib.import_module("keras_hub")
    except ImportError as error:
        raise InputError(f"KerasHub cannot be imported ({error}). {NEEDS_HUB}") from None


class Pretrained:
    """Either `preset` is what KerasHub's `from_preset` takes, or `file` has a plain Keras model."""

    def __init__(self, source: str, lora: int | None) -> None:
        self.source, self._lora = source, lora
        self.preset: str | None = None
        self.file: Path | None = None
        if url_scheme(source) in _HUBS:
            self.preset = source
        elif (path := local_path(source)).suffix.lower() == ".keras":
            self._open_file(path)
        elif path.is_dir() or (os.sep not in source and not path.suffix):
            self.preset = source
        else:
            raise InputError(
                f"{source} is neither a folder nor a .keras file. Give --pretrained one of those, "
                "or a KerasHub preset such as hf://timm/resnet18.a1_in1k."
            )
        # A local file's name alone, so that the run still resumes when it has been moved.
        self.name = source if url_scheme(source) else Path(source).resolve().name
        self.settings = {"pretrained": self.name, "lora": lora}

    def _open_file(self, path: Path) -> None:
        model = load_model(path)
        if not type(model).__module__.startswith("keras_hub."):
            self.file = path
        elif getattr(model, "preprocessor", None) is None:
            raise InputError(
                f"{path} holds a KerasHub model without its preprocessor. Give its preset, or a "
                "folder that `save_to_preset` has written."
            )
        else:
            self._folder = tempfile.TemporaryDirectory()
            model.save_to_preset(self._folder.name)
            self.preset = self._folder.name

    @contextlib.contextmanager
    def loading(self, what: str) -> Iterator[Any]:
        """Yield the `keras_hub` module. What fails in here is reported as the preset's fault."""
        try:
            yield hub()
        except SamestepError:
            raise
        except Exception as error:  # Each hub's client has many kinds, with no common base.
            cause = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
            raise InputError(
                f"Cannot load {what} from {self.source}: {cause}. Check the preset's name and the "
                "network, or give a local preset folder."
            ) from None

    def backbone(self, **of_preset: Any) -> keras.Model:
        """A new copy of it, in the present precision, with LoRA if that was asked for."""
        policy = keras.config.dtype_policy()
        if self.file is not None:
            backbone = _without_classes(load_model(self.file))
            for layer in models.layers_of(backbone):
                if layer.dtype_policy.name == policy.variable_dtype:
                    layer.dtype_policy = policy
        else:
            with self.loading("a backbone") as keras_hub:
                backbone = keras_hub.models.Backbone.from_preset(
                    self.preset, dtype=policy, **of_preset
                )
        if self._lora:
            _enable_lora(backbone, self._lora)
        return backbone


def _enable_lora(backbone: keras.Model, rank: int) -> None:
    """On a KerasHub model's attention layers or, without any, on all kernels."""
    inner = models.layers_of(backbone)[1:]
    if hasattr(backbone, "enable_lora"):
        backbone.enable_lora(rank)
    if not any(getattr(layer, "lora_enabled", False) for layer in inner):
        for layer in inner:
            layer.trainable = False
        for layer in inner:
            if hasattr(layer, "enable_lora") and not isinstance(layer, layers.Embedding):
                layer.trainable = True
                layer.enable_lora(rank)


def classifier(
    inputs: Any, features: Any, classes: int, example: Any, *, learning_rate: float
) -> keras.Model:
    """Put a new last layer on a backbone's features, and freeze the weights that go unused.

    The last layer must learn faster than the backbone does at its usual `learning_rate`. Under
    Adam, a layer's pace follows the size of its inputs, so the features are scaled for that.
    """
    x = layers.LayerNormalization(center=False, scale=False, epsilon=1e-6)(features)
    x = layers.Dropout(0.1)(layers.Rescaling(_LAST_LAYERS_RATE / learning_rate)(x))
    logits = layers.Dense(classes, kernel_initializer="zeros", dtype="float32", name="logits")
    model = keras.Model(inputs, logits(x), name="fine_tuned")
    weights = model.trainable_weights
    with tf.GradientTape() as tape:
        outputs = model(tf.nest.map_structure(tf.constant, example), training=False)
    for weight, gradient in zip(weights, tape.gradient(outputs, weights), strict=True):
        weight.trainable = gradient is not None  # BERT's pooler has none, for one.
    return model


def features_of(outputs: Any, source: str) -> Any:
    """A backbone's one output, or the one that has an entry for each token."""
    if isinstance(outputs, dict) and "sequence_output" in outputs:
        return outputs["sequence_output"]
    if len(flat := keras.tree.flatten(outputs)) != 1 or not 2 <= len(flat[0].shape) <= 4:
        raise InputError(
            f"{source} cannot be fine-tuned here. Give a backbone whose one output is features."
        )
    return flat[0]


def pooled(features: Any) -> Any:
    """The mean over the pixels or the tokens, if there are any."""
    pooling = {3: layers.GlobalAveragePooling1D, 4: layers.GlobalAveragePooling2D}
    return pooling[len(features.shape)]()(features) if len(features.shape) > 2 else features


def _without_classes(model: keras.Model) -> keras.Model:
    """A model that ends in a softmax is a classifier, whose last layer is not wanted."""
    last = model.layers[-1]
    if not isinstance(last, layers.Dense) or last.activation is not keras.activations.softmax:
        return model
    return keras.Model(model.inputs[0], last.input, name=model.name)


def refuse_options(pretrained: str | None, lora: int | None, **from_scratch: bool) -> None:
    """`from_scratch` says, of each option that only new models take, whether it was given."""
    if pretrained is None and lora is not None:
        raise InputError("--lora adapts a pretrained model. Name one with --pretrained.")
    for name, is_given in from_scratch.items():
        if pretrained is not None and is_given:
            option = "--" + name.replace("_", "-")
            raise InputError(f"--pretrained already decides what {option} would. Leave one out.")
