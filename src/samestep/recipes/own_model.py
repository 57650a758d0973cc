"""`export`, `evaluate` and `predict` for a model that no recipe made."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.errors import InputError
from samestep.exporting import inputs, keras_model, loading, names
from samestep.exporting.deployment import Export
from samestep.formats import arrays, tables
from samestep.formats.model_files import ModelFile
from samestep.recipes import text_inputs
from samestep.recipes.own_data import Reader, Rows
from samestep.recipes.prediction import Prediction
from samestep.serve.codec import Arrays
from samestep.serve.servable import describe
from samestep.storage.files import local_path
from samestep.storage.remote import Folder

_EXAMPLE_ROWS = 3
_BATCH_SIZE = 32


@dataclass(frozen=True)
class _Model:
    keras_model: Any
    structure: Any
    """The specs of its inputs, nested as it takes them. None if they are not known."""

    @classmethod
    def load(
        cls, file: ModelFile, modules: Sequence[str], data: Path | None, *, compiled: bool = False
    ) -> "_Model":
        """A subclassed model's inputs are taken from the arrays in `data`, if it has some."""
        model = loading.load(file, modules, compiled=compiled)
        if (structure := inputs.declared(model)) is not None:
            return cls(model, structure)
        structure = loading.built_inputs(file)
        if data is None or data.suffix.lower() not in arrays.SUFFIXES:
            return cls(model, structure)
        stored = arrays.read_arrays(data)
        keys = list(inputs.named_specs(structure)) if tf.nest.is_nested(structure) else []
        if keys and set(keys) <= stored.keys():
            specs = [inputs.like(stored[key]) for key in keys]
            return cls(model, tf.nest.pack_sequence_as(structure, specs))
        usual = [key for key in stored if key.lower() in ("x", "x_test") or len(stored) == 1]
        return cls(model, inputs.like(stored[usual[0]]) if usual and not keys else structure)

    @property
    def specs(self) -> dict[str, tf.TensorSpec]:
        if self.structure is None:
            raise InputError(
                "The file of this subclassed model does not say what it takes. Give the rows as a "
                '.npy file, or as np.savez("data.npz", x=x, y=y).'
            )
        return inputs.named_specs(self.structure)

    def batches(self, given: Arrays, targets: Any = None) -> tf.data.Dataset:
        tensors = [tf.constant(given[name], spec.dtype) for name, spec in self.specs.items()]
        x = tf.nest.pack_sequence_as(self.structure, tensors)
        rows = tf.data.Dataset.from_tensor_slices((x,) if targets is None else (x, targets))
        return rows.batch(_BATCH_SIZE).map(
            lambda x, *y: (inputs.as_declared(self.keras_model, x), *y)
        )

    def outputs(self, given: Arrays) -> Any:
        return self.keras_model.predict(self.batches(given), verbose=0)

    def output_names(self, outputs: Any) -> list[str]:
        return names.of_outputs(outputs, names.of_heads(self.keras_model))


def export(
    file: ModelFile,
    directory: Folder,
    name: str | None,
    modules: Sequence[str],
    example: Path | None = None,
) -> Export:
    model = _Model.load(file, modules, example)
    rows = None
    if example is not None:
        found = Reader(model.specs).read(example).inputs
        rows = {key: array[:_EXAMPLE_ROWS] for key, array in found.items()}
    return keras_model.export(
        model.keras_model, str(directory), example=rows, input_signature=model.structure, name=name
    )


def evaluate(file: ModelFile, data: Path, modules: Sequence[str], **reading: Any) -> dict[str, Any]:
    """The loss and the metrics that the model was compiled with."""
    if not file.compile_config or not file.compile_config.get("loss"):
        raise InputError(
            f"{file.path} was saved without a loss from `compile`, so there is nothing to measure. "
            "`samestep predict` gives its outputs."
        )
    model = _Model.load(file, modules, data, compiled=True)
    reader = Reader(model.specs, **reading)
    with _failing_on(data):
        first = {name: array[:1] for name, array in _first_inputs(reader, model, data).items()}
        outputs = model.outputs(first)
        rows = reader.read(data, model.output_names(outputs))
        targets = [
            _as_target(target, output, str(file.compile_config["loss"]))
            for target, output in zip(rows.targets.values(), tf.nest.flatten(outputs), strict=True)
        ]
        y = tf.nest.pack_sequence_as(outputs, targets)
        batches = model.batches(rows.inputs, tuple(y) if isinstance(y, list) else y)
        figures = model.keras_model.evaluate(batches, verbose=0, return_dict=True)
    plain = {name: np.asarray(value).tolist() for name, value in figures.items()}
    return plain | {"examples": len(targets[0])}


def predict(
    file: ModelFile, given: Sequence[str], modules: Sequence[str], **reading: Any
) -> list[Prediction]:
    """Each input is a file of arrays, a table, or a text for a model that takes one."""
    model = _Model.load(file, modules, Path(given[0]) if given else None)
    reader = Reader(model.specs, **reading)
    (name, spec), *others = reader.specs.items()
    paths = [Path(one) for one in given]
    are_files = [tables.is_table(p) or p.suffix.lower() in arrays.SUFFIXES for p in paths]
    if spec.dtype == tf.string and not others and not any(are_files):
        found = text_inputs.gather(
            given, lambda path: text_inputs.whole_files(path, reader.encoding), reader.encoding
        )
        strings = np.array([one.text for one in found], object)
        parts = [Rows({name: strings.reshape([-1] + [1] * (spec.shape.rank - 1))}, {})]
    elif given:
        parts = [reader.read(local_path(one)) for one in given]
    else:
        raise InputError("Name a .npy or .npz file, or a table, with the rows to predict for.")
    results = []
    for rows in parts:
        with _failing_on(" or ".join(given[:3]) or "these texts"):
            outputs = model.outputs(rows.inputs)
        inputs.require_dense(outputs, "One of the model's outputs")
        keys = model.output_names(outputs)
        for row, values in enumerate(zip(*tf.nest.flatten(outputs), strict=True)):
            plain = dict(zip(keys, map(_as_plain, values), strict=True))
            results.append(Prediction(plain, rows.ids[row] if rows.ids else {}))
    return results


def _first_inputs(reader: Reader, model: _Model, data: Path) -> Arrays:
    """Rows on which the model shows its outputs, which say which labels to read."""
    if data.suffix.lower() in arrays.SUFFIXES:
        return reader.read(data).inputs
    return inputs.made_up(model.specs)


def _as_target(target: np.ndarray, output: np.ndarray, loss: str) -> np.ndarray:
    """Class numbers become one-hot rows if the loss takes those."""
    takes_one_hot = "categorical" in loss.lower() and "sparse" not in loss.lower()
    classes = np.arange(output.shape[-1])
    if takes_one_hot and target.ndim == output.ndim - 1 and np.isin(target, classes).all():
        return (target[..., None] == classes).astype("float32")
    return target


def _as_plain(value: Any) -> Any:
    array = np.asarray(value)
    if array.dtype.kind in "OS":
        array = np.char.decode(array.astype(bytes), errors="replace")
    elif array.dtype.kind not in "biu":
        array = array.astype(np.float64)
    return array.item() if array.size == 1 else array.tolist()


@contextlib.contextmanager
def _failing_on(data: object) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, TypeError, tf.errors.OpError) as error:
        raise InputError(
            f"The model fails on {data}. Give inputs and labels as it got them in training. The "
            f"cause: {describe(error)}"
        ) from None
