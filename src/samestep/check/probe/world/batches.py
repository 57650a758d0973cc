"""Has the script run again with smaller batches, when one step takes too long on a CPU.

This works where the size is an argument of `fit` or `Dataset.batch`. The run on N devices and the
run on one divide it by the same number, so what they are compared on does not change.
"""

from typing import Any

from samestep.check.evidence import SmallerBatch
from samestep.check.probe import hooks, state
from samestep.compat import patching, probe_ops

# Rules on the order and the spread of data need a few rows to a batch: see `unshuffled`.
_FEWEST_ROWS = 8
_KERAS_DEFAULT = 32

_sizes: set[int] = set()  # that the script asked for


def install() -> None:
    for dataset in probe_ops.DATASET_CLASSES[:1]:  # TensorFlow 1's class calls this one
        for name in ("batch", "padded_batch"):
            patching.wrap(dataset, name, _on_batch)


def too_slow(rows: int) -> None:
    """Ends this run if a step on `rows` rows for each replica can be made smaller."""
    lanes = state.evidence.replicas
    if state.job.full_batch or state.job.smaller_batch or not {rows, rows * lanes} & _sizes:
        return
    if smaller := next((n for n in range(_FEWEST_ROWS, rows) if rows % n == 0), None):
        state.evidence.smaller_batch = SmallerBatch(rows, lanes, factor=rows // smaller)
        state.evidence.retry = "smaller-batch"
        state.stop()


def _smaller(size: Any) -> Any:
    if not hasattr(size, "__index__") or hasattr(size, "graph"):  # None, or not known yet
        return size
    _sizes.add(int(size))
    plan = state.job.smaller_batch
    if plan and int(size) in (plan.rows, plan.rows * plan.replicas):
        return int(size) // plan.factor
    return size


def _on_batch(original: Any, dataset: Any, batch_size: Any, *args: Any, **kwargs: Any) -> Any:
    return original(dataset, batch_size if state.roles else _smaller(batch_size), *args, **kwargs)


@hooks.on("fit")
@hooks.on("evaluate")
def _on_keras_call(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    data = args[0] if args else kwargs.get("x")
    if len(args) > 2:
        args = *args[:2], _smaller(args[2]), *args[3:]
    elif kwargs.get("batch_size"):
        kwargs["batch_size"] = _smaller(kwargs["batch_size"])
    elif hasattr(data, "shape") and _smaller(_KERAS_DEFAULT) != _KERAS_DEFAULT:
        kwargs["batch_size"] = _smaller(_KERAS_DEFAULT)
    return original(model, *args, **kwargs)
