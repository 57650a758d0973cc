"""A text classifier on a pretrained backbone, with that backbone's own tokenizer."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from samestep.errors import InputError
from samestep.recipes import pretrained
from samestep.recipes.pretrained import Pretrained
from samestep.recipes.run import Run, load_model
from samestep.storage import files

_FOLDER = "preprocessor"
_MAX_LENGTH = 256
_BYTES_PER_TOKEN = 64  # A text is cut to this before it is tokenized. Tokens have about 5 bytes.
_TEXTS_AT_ONCE = 256


class Encoder:
    """Turns texts into the model's input. Without a KerasHub preprocessor, that is the texts."""

    def __init__(self, preprocessor: keras.Layer | None, max_length: int) -> None:
        self._preprocessor, self._max_length = preprocessor, max_length
        # The graph that an export has, so that training and serving cannot tokenize differently.
        self._traced = tf.function(self.in_graph, [tf.TensorSpec([None], tf.string)])

    @classmethod
    def load(cls, run: Run) -> "Encoder":
        preprocessor = None
        if run.settings["has_preprocessor"]:
            pretrained.hub()  # Its `from_preset` would also ask for a backbone in the folder.
            config = json.loads(run.file(f"{_FOLDER}/preprocessor.json").read_text("utf-8"))
            preprocessor = keras.saving.deserialize_keras_object(config, safe_mode=True)
            preprocessor.load_preset_assets(str(run.path / _FOLDER))
        return cls(preprocessor, run.settings["max_length"])

    def save(self, folder: Path) -> None:
        if self._preprocessor is not None:
            with files.writing(folder / _FOLDER):
                self._preprocessor.save_to_preset(str(folder / _FOLDER))

    def data(self, texts: Sequence[str], labels: np.ndarray) -> tuple[Any, np.ndarray]:
        return self.inputs(texts), labels

    def inputs(self, texts: Sequence[str]) -> Any:
        """Padded to the longest of these texts."""
        starts = range(0, len(texts), _TEXTS_AT_ONCE)
        parts = [self._traced(tf.constant(texts[i : i + _TEXTS_AT_ONCE])) for i in starts]
        x = tf.nest.map_structure(lambda *own: np.concatenate([a.numpy() for a in own]), *parts)
        return x if self._preprocessor is None else _trimmed(x, x["padding_mask"].sum(1).max())

    one_batch = inputs

    def in_graph(self, texts: tf.Tensor) -> Any:
        starts = tf.strings.substr(texts, 0, _BYTES_PER_TOKEN * self._max_length)
        starts = tf.strings.unicode_transcode(starts, "UTF-8", "UTF-8", errors="ignore")
        return starts if self._preprocessor is None else self._preprocessor(starts)

    def examples(self) -> list[str]:
        return ["A short text.", "Another one, which has a few more words than the first."]


def _trimmed(inputs: dict[str, np.ndarray], length: int) -> dict[str, np.ndarray]:
    return {name: np.ascontiguousarray(array[:, :length]) for name, array in inputs.items()}


class FineTuning:
    def __init__(self, source: Pretrained, max_length: int | None) -> None:
        self._source, self._max_length, preprocessor = source, max_length or _MAX_LENGTH, None
        if source.file is None:
            with source.loading("a text classifier's tokenizer") as keras_hub:
                preprocessor = keras_hub.models.TextClassifierPreprocessor.from_preset(
                    source.preset, sequence_length=self._max_length
                )
        else:
            inputs = getattr(load_model(source.file), "inputs", None) or []
            if (
                len(inputs) != 1
                or inputs[0].dtype != "string"
                or inputs[0].shape[1:] not in ((), (1,))
            ):
                raise InputError(
                    f"{source.file} cannot be fine-tuned here, since it has no tokenizer. Give a "
                    "model that takes strings, or a KerasHub preset."
                )
        self.encoder = Encoder(preprocessor, self._max_length)
        self._rate = 1e-3 if source.settings["lora"] else 5e-5
        self.optimizer = "adamw", {"sgd": 2e-3, "adam": self._rate}
        self.settings: dict[str, Any] = {
            "model": source.name,
            **source.settings,
            "has_preprocessor": preprocessor is not None,
            "max_length": self._max_length,
        }

    def model(self, data: tuple[Any, np.ndarray], classes: int) -> keras.Model:
        backbone, name = self._source.backbone(), self._source.source
        if not self.settings["has_preprocessor"]:
            texts = keras.Input((), dtype="string", name="text")
            given = texts if len(backbone.inputs[0].shape) == 1 else ops.expand_dims(texts, 1)
            features = pretrained.pooled(pretrained.features_of(backbone(given), name))
            return pretrained.classifier(
                texts, features, classes, data[0][:2], learning_rate=self._rate
            )

        if self._max_length > (most := getattr(backbone, "max_sequence_length", None) or np.inf):
            raise InputError(f"{name} reads at most {most} tokens. Use --max-length {most}.")
        inputs = {k: keras.Input((None,), dtype=v.dtype.name, name=k) for k, v in data[0].items()}
        tokens = pretrained.features_of(backbone(inputs), name)
        features = layers.GlobalAveragePooling1D()(tokens, mask=inputs["padding_mask"])
        example = _trimmed({name: array[:2] for name, array in data[0].items()}, 4)
        return pretrained.classifier(inputs, features, classes, example, learning_rate=self._rate)
