"""What decides the result of a `fit`, as far as that is known before its first step."""

import itertools
import os
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.compat import models
from samestep.runs import identity
from samestep.script.journal import Description
from samestep.script.resume import digests, feed, objects, values, variables
from samestep.script.resume.keeper import Keeper
from samestep.script.resume.objects import Objects

_SETTINGS = (
    "batch_size",
    "shuffle",
    "class_weight",
    "steps_per_epoch",
    "initial_epoch",
    "validation_split",
    "validation_steps",
    "validation_batch_size",
    "validation_freq",
)
# A callback whose code has one of these words may change the training, or files that count.
_ACTS = {"assign", "assign_add", "assign_sub", "set_value", "batch_set_value", "set_weights"}
_ACTS |= {"load_weights", "restore", "compile", "make_train_function", "fit", "train_on_batch"}
_ACTS |= {"apply", "apply_gradients", "setattr", "reset_state", "reset_states"}
_ACTS |= {"save", "save_weights", "save_model"}
_PLACES = ("path", "dir", "directory", "folder", "file", "filename", "verbose")
_MOST_FILES, _BYTES_OF_A_FILE = 10_000, 1 << 16


def describe(
    keeper: Keeper, model: Any, arguments: Mapping[str, Any], callbacks: Mapping[str, Any]
) -> tuple[Description, set[int]]:
    """The description, and the ids of the handles of the variables that it covers."""
    of_model = Objects({"model": model})
    weights = weights_of(model)
    ignored = {id(models.storage(v).handle) for m in objects.metrics_of(model) for v in m.variables}
    ignored |= {id(h) for path, h in of_model.variables.items() if path.endswith("_counter")}
    covered = {id(handle) for handle in of_model.variables.values()}
    ignored |= {id(handle) for handle in weights}
    others = [handle for handle in of_model.variables.values() if id(handle) not in ignored]
    acting, listening = {}, {}
    for name, callback in callbacks.items():
        found = Objects({"callback": callback}, leaving_out=of_model.seen)
        if acts(found):
            acting[name] = digest(keeper, found, places=False)
            covered |= {id(handle) for handle in found.variables.values()}
            if any("epochs" in code.read for code, _ in found.code):
                acting[f"{name}, epochs"] = arguments["epochs"]
        elif any(code.remembers for code, _ in found.code):
            listening[name] = digests.of([code.digest for code, is_users in found.code if is_users])
    data = [arguments["x"], arguments["y"], arguments["sample_weight"]]
    description = {
        "kind": "fit",
        "weights": weights_digest(keeper, model),
        "optimizer": identity.plain(getattr(model, "optimizer", None)),
        "optimizer_state": digests.of(list(map(keeper.variables.version, others))),
        "loss": identity.plain(getattr(model, "loss", None)),
        **{name: identity.plain(arguments[name]) for name in _SETTINGS},
        # A generator is known by its batches, which are all read again.
        "data": None if feed.kind_of(data[0]) == "generator" else _of_data(keeper, data),
        "validation_data": _of_data(keeper, arguments["validation_data"]),
        "callbacks": acting,
        "listeners": listening,
        "epochs": identity.plain(arguments["epochs"]),
        **keeper.place(weights),
    }
    return description, covered


def weights_of(model: Any) -> list[tf.Tensor]:
    """Their handles, in the order in which they were made."""
    own = {id(handle): handle for handle in _own_weights(model)}
    return sorted(own.values(), key=lambda handle: variables.of(handle).serial)


def weights_digest(keeper: Keeper, model: Any) -> str:
    return digests.of(list(map(keeper.variables.version, weights_of(model))))


def acts(callback: Objects) -> bool:
    return any(code.stored_elsewhere or code.read & _ACTS for code, _ in callback.code)


def digest(keeper: Keeper, found: Objects, *, places: bool = True) -> str:
    """Without `places`, it does not count where a callback writes its files."""
    tallies = found.tallies()
    slots = [
        (path, found.digests[path])
        for path, slot in found.slots.items()
        if slot.id not in tallies
        and not values.is_clock(slot.get())
        and (places or not str(slot.key).lower().endswith(_PLACES))
    ]
    return digests.of(
        found.facts,
        slots,
        [code.digest for code, is_users in found.code if is_users],
        list(map(keeper.variables.version, found.variables.values())),
    )


def _own_weights(layer: Any) -> list[tf.Tensor]:
    try:
        metrics = {id(v) for metric in objects.metrics_of(layer) for v in metric.variables}
        return [
            models.storage(v).handle
            for v in layer.weights
            if id(v) not in metrics and _has_handle(v)
        ]
    except ValueError:  # A tf_keras model that is not built refuses.
        return []


def _has_handle(weight: Any) -> bool:
    """A lookup layer of tf_keras counts its table among its weights."""
    return hasattr(models.storage(weight), "handle")


def _of_data(keeper: Keeper, data: Any) -> str:
    found = Objects({"data": data})
    names = itertools.chain.from_iterable(map(_file_names, found.names))
    return digests.of(
        digest(keeper, found), list(map(_of_file, itertools.islice(names, _MOST_FILES)))
    )


def _file_names(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple) and value and not isinstance(value[0], str | bytes):
        for item in value[:8]:
            yield from _file_names(item)
    elif isinstance(value, str | bytes | os.PathLike | list | tuple) or _holds_strings(value):
        names = np.asarray(value, object).ravel()
        if names.size and isinstance(names[0], str | bytes | os.PathLike) and _is_file(names[0]):
            yield from names


def _holds_strings(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "OSU"
    return values.is_tensor(value) and value.dtype == tf.string


def _is_file(name: Any) -> bool:
    return len(os.fspath(name)) < 4096 and os.path.isfile(name)


def _of_file(name: Any) -> tuple[int, int] | None:
    try:
        with open(name, "rb") as file:
            return os.path.getsize(name), zlib.crc32(file.read(_BYTES_OF_A_FILE))
    except (OSError, ValueError, TypeError):
        return None
