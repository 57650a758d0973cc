"""Ops on channels-first images, for which a CPU has no kernel."""

import inspect
from typing import Any

import tensorflow as tf

from samestep.compat import patching, probe_names


def allow_without_a_gpu() -> None:
    def on_any_device(original: Any, *args: Any, **kwargs: Any) -> Any:
        if tf.config.get_visible_devices("GPU"):
            return original(*args, **kwargs)
        return between_transposes(original, *args, **kwargs)

    targets = map(probe_names.resolve, probe_names.IMAGE_OPS)
    patching.install_under_every_name((*target, on_any_device) for target in targets)


def between_transposes(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a channels-first op between two transposes."""
    call = inspect.signature(original).bind(*args, **kwargs)
    given = call.arguments
    layout = given.get("data_format") or ""
    layout = layout.decode() if isinstance(layout, bytes) else layout
    if not layout.startswith("NC"):
        return original(*args, **kwargs)
    order = [0, *range(2, len(layout)), 1]
    image = next(name for name in probe_names.IMAGE_OPS.values() if name in given)
    given[image] = tf.transpose(given[image], order)
    given["data_format"] = "".join(layout[axis] for axis in order)
    for name in ("strides", "ksize", "dilations"):
        if given.get(name) is not None:
            given[name] = [given[name][axis] for axis in order]
    if paddings := given.get("explicit_paddings"):
        given["explicit_paddings"] = [paddings[2 * axis + end] for axis in order for end in (0, 1)]
    if "input_sizes" in given:
        given["input_sizes"] = tf.stack([given["input_sizes"][axis] for axis in order])
    result = original(**given)
    back = [order.index(axis) for axis in range(len(order))]
    if isinstance(result, tuple):
        return type(result)(tf.transpose(result[0], back), *result[1:])
    return tf.transpose(result, back)
