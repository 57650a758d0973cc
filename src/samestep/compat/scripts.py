"""The private places in TensorFlow and Keras at which `samestep run` takes over a script's work."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from samestep.compat import versions
from samestep.compat.patching import Override, Patch

with versions.private_names():
    from tensorflow.python.autograph.operators import control_flow
    from tensorflow.python.data.ops import dataset_autograph
    from tensorflow.python.eager import context, record
    from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
    from tensorflow.python.ops import gradients_util

    KerasTrainer: Any = type("Absent", (), {})  # The class that has Keras 3's `fit`.
    if not versions.keras_is_version_2():
        from keras.src.backend.tensorflow import trainer

        # Keras 3.16 renamed it.
        KerasTrainer = getattr(trainer, "TensorFlowTrainer", None) or trainer.Trainer


def function_calls(override: Override) -> Patch:
    """Every call of a `tf.function`, as `override(stock, concrete, arguments, captured)`."""

    def call(stock: Any, concrete: Any, tensor_inputs: Any, captured_inputs: Any) -> Any:
        return override(stock, concrete, tensor_inputs, captured_inputs)

    return ConcreteFunction, "_call_flat", call


def shape_and_type(tensor: tf.Tensor) -> tuple[Any, int]:
    """Of an eager tensor, several times quicker than through its public properties."""
    return tensor._shape_tuple(), tensor._datatype_enum()


def pack_outputs(concrete: Any, outputs: Sequence[tf.Tensor]) -> Any:
    return concrete.function_type.pack_output(outputs)


def is_taped(tensors: Sequence[tf.Tensor], variables: Sequence[tf.Variable]) -> bool:
    """Whether an eager GradientTape would record a call with these inputs."""
    if not record.could_possibly_record():
        return False
    return any(v.trainable for v in variables) or bool(
        gradients_util.PossibleTapeGradientTypes(tensors)
    )


def setting_the_seed(override: Override) -> Patch:
    return context.Context, "_set_global_seed", override


def step_functions(override: Override) -> Patch:
    """`override(stock, model, step)` makes `train_function` and `test_function`."""
    return KerasTrainer, "_make_function", override


def iterate_over_datasets() -> None:
    """Make `for batch in dataset`, in a `tf.function`, a loop of that function's own graph.

    AutoGraph would hand the loop's body to tf.data, which runs it on the host.
    """
    registry = control_flow.for_loop_registry

    def loop(dataset: tf.data.Dataset, *arguments: Any, **options: Any) -> None:
        control_flow.for_stmt(iter(dataset), *arguments, **options)

    dataset_autograph._tf_ag_dataset_for_stmt = loop  # tf.data registers it on first use.
    if tf.data.Dataset in registry._registry:
        registry._registry[tf.data.Dataset] = loop


def start_again(iterator: Any) -> None:
    """Of the default strategy, and in place, since a traced function may have captured it."""
    dataset = iterator._dataset._apply_debug_options()
    resource = iterator._iterator._iterator_resource
    tf.raw_ops.MakeIterator(dataset=dataset._variant_tensor, iterator=resource)


def strategy_modules() -> list[Any]:
    """Every module through which a script can name a strategy."""
    roots = tf.distribute, tf.compat.v2.distribute, tf.compat.v1.distribute
    return [module for root in roots for module in (root, root.experimental)]
