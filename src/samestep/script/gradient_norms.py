"""The norm of the gradients that a Keras optimizer is given, before clipping, for the log."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from samestep.compat import pipelines
from samestep.script.resume import variables

_ATTRIBUTE = "samestep_norm"


class GradientNorms:
    """A traced step leaves each norm in a variable of ours."""

    def __init__(self) -> None:
        self._variables: weakref.WeakKeyDictionary[Any, tf.Variable] = weakref.WeakKeyDictionary()

    def apply(self, stock: Any, optimizer: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
        """For Keras 3's `apply`."""
        gradients = list(gradients)
        self._note(optimizer, gradients)
        return stock(optimizer, gradients, *args, **kwargs)

    def apply_gradients(
        self, stock: Any, optimizer: Any, grads_and_vars: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """For tf_keras's."""
        pairs = list(grads_and_vars)
        self._note(optimizer, (gradient for gradient, _ in pairs))
        return stock(optimizer, pairs, *args, **kwargs)

    def of(self, captured: Sequence[tf.Tensor]) -> dict[str, float]:
        """After a call of the function that has captured these tensors."""
        own = [getattr(x, _ATTRIBUTE)() for x in captured if hasattr(x, _ATTRIBUTE)]
        return {
            f"gradient_norm_{i}" if i else "gradient_norm": float(variable)
            for i, variable in enumerate(filter(lambda v: v is not None, own))
        }

    def _note(self, optimizer: Any, gradients: Iterable[Any]) -> None:
        if not tf.inside_function() or not (given := [g for g in gradients if g is not None]):
            return
        if optimizer not in self._variables:
            self._variables[optimizer] = variable = pipelines.untracked_scalar()
            variables.of(variable.handle).is_ours = True
            setattr(variable.handle, _ATTRIBUTE, weakref.ref(variable))
        entries = (g.values if isinstance(g, tf.IndexedSlices) else g for g in given)
        norm = tf.linalg.global_norm([tf.cast(x, tf.float32) for x in entries])
        self._variables[optimizer].assign(norm, read_value=False)
