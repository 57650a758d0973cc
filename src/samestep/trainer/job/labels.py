"""Checks of labels and outputs against the losses, which a GPU would not make."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from samestep.compat import patching
from samestep.data.sources import Rows
from samestep.errors import InputError

_SPARSE = (keras.losses.sparse_categorical_crossentropy,)
_ENTROPIES = (*_SPARSE, keras.losses.categorical_crossentropy, keras.losses.binary_crossentropy)


@dataclass
class Pairings:
    """Each loss that Keras called on an example batch, with its targets and the model's output."""

    found: list[tuple[keras.Loss, int, tf.Tensor]] = field(default_factory=list)

    def watching(self, batch: Any) -> contextlib.AbstractContextManager[None]:
        """Targets are noted by their place among the batch's arrays."""
        places = {id(tensor): i for i, tensor in enumerate(tf.nest.flatten(batch))}

        def call(
            stock: Any, loss: keras.Loss, y_true: Any, y_pred: Any, *args: Any, **kwargs: Any
        ) -> Any:
            if id(y_true) in places and tf.is_tensor(y_pred):
                self.found.append((loss, places[id(y_true)], y_pred))
            return stock(loss, y_true, y_pred, *args, **kwargs)

        return patching.overriding([(keras.Loss, "__call__", call)])

    def refuse_labels_out_of_range(self, rows: Rows) -> None:
        """On a GPU such a label gives NaN, and under XLA a wrong loss, with no error."""
        for loss, place, output in self.found:
            if getattr(loss, "fn", None) not in _SPARSE:
                continue
            config, labels = loss.get_config(), tf.nest.flatten(rows)[place]
            classes = output.shape[config.get("axis", -1)]
            wrong = ~((labels >= 0) & (labels < classes)) & (labels != config.get("ignore_class"))
            if wrong.any():
                raise InputError(
                    f"The label {labels[wrong][0]} is out of range: the model has {classes} "
                    f"outputs, so labels run from 0 to {classes - 1}. Renumber the labels from 0, "
                    "or give the last layer more units."
                )

    def refuse_logits_as_probabilities(self) -> None:
        """Keras would clip the logits to [0, 1] and train on, to chance accuracy."""
        for loss, _, output in self.found:
            if getattr(loss, "fn", None) in _ENTROPIES and not loss.get_config().get("from_logits"):
                values: Any = tf.cast(output, tf.float32).numpy()
                if values.min() < -1e-3 or values.max() > 1 + 1e-3:
                    raise InputError(
                        f"The loss {loss.name!r} expects probabilities, but the model's outputs "
                        f"run from {values.min():.3g} to {values.max():.3g}. Pass a loss object "
                        "with from_logits=True."
                    )
