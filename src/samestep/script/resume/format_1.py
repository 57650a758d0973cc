"""Resuming from a script's run folder of format 1, whose checkpoints know little of their job.

All that they do know is compared: the command, the variables' shapes, the first step's learning
rate and loss, and the checksum of the last batch. The `fit` then goes on as a job like any other.
"""

import functools
import math
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.compat import models, runtime
from samestep.runs import callback_memory, log
from samestep.runs.checkpoints import Checkpoints, Snapshot
from samestep.runtime import copies, deferred
from samestep.script.functions import checksum
from samestep.script.resume import values
from samestep.script.resume.catching_up import CatchingUp, Differs, go_on_at
from samestep.script.resume.fit import Fit, learning_rate, shapes_of

_ROUNDING = 1e-4  # The first step may have run on other devices.


def try_stored_fits(fit: Fit, catching_up: CatchingUp) -> bool:
    keeper, journal, has_said = fit.keeper, fit.journal, False
    for part in journal.from_chief(functools.partial(_parts, fit))["parts"]:
        stored = journal.from_chief(functools.partial(_open, fit, part))
        try:
            with catching_up.undone_if_it_differs():
                epochs = _require_same(fit, catching_up, stored)
        except Differs as problem:
            if has_said:  # The first that is left is the likeliest.
                continue
            has_said = True
            text = f"this `fit` trains anew. It is not checkpoints/{part}, since {problem}."
            fit.why_anew = functools.partial(keeper.session.say, text)
            continue
        keeper.used_parts.add(part)
        _go_on(fit, stored, epochs)
        keeper.session.say(f"checkpoints/{part} is resuming from step {journal.steps:,}.")
        return True
    return False


def _parts(fit: Fit) -> Snapshot:
    journal, settings = fit.journal, fit.keeper.session.settings
    names = ("command", "seed", "virtual_devices")
    if not journal.format_1 or any(journal.format_1.get(name) != settings[name] for name in names):
        return {"parts": []}
    found = (path.parent.name for path in journal.path.glob("checkpoints/fit-*/step-*.npz"))
    return {"parts": sorted(set(found) - fit.keeper.used_parts, key=lambda name: (len(name), name))}


def _open(fit: Fit, part: str) -> Snapshot:
    """With the lines of the log that are this `fit`'s."""
    checkpoints = Checkpoints(fit.journal.path / "checkpoints", part=part)
    stored = checkpoints.newest() or {}
    steps, records = stored["place"][0], log.read(fit.journal.format_1_log)
    before = checkpoints.newest_step - steps
    own = [r | {"step": r["step"] - before} for r in records if 0 < r["step"] - before <= steps]
    return stored | {"log": own}


def _require_same(fit: Fit, catching_up: CatchingUp, stored: Snapshot) -> list[dict[str, Any]]:
    records, (steps, over) = stored["log"], stored["place"]
    first = fit.arguments["initial_epoch"]
    if len(records) != steps or records[0]["epoch"] != first + 1:
        raise Differs("its log does not begin with this epoch")
    counts = np.bincount([record["epoch"] - first - 1 for record in records]).tolist()
    if first + len(counts) > fit.arguments["epochs"]:
        raise Differs("that has more epochs")
    fit.feed.stay()
    epochs = fit.feed.read_ahead(counts, last_ends=over == len(counts) and not stored["stopped"])
    if [epoch["batches"] for epoch in epochs] != counts:
        raise Differs("its epochs have another length")
    shapes, batch = [], None
    for step, batch in zip(range(steps), fit.feed.batches_read(), strict=False):
        if not step:
            first_batch = batch
        if shapes_of(batch) not in shapes:
            shapes.append(shapes_of(batch))
    if checksum(batch) != stored["batch"]:
        raise Differs("its data is not the same, or comes in another order")
    traced = {id(call.function): (call, own) for own in shapes for call in [catching_up.trace(own)]}
    fit.calls = [call for call, _ in traced.values()]
    fit.progress.traces = [{"graph": call.graph, "shapes": own} for call, own in traced.values()]
    specs = list(map(runtime.variable_spec, _handles(fit)))
    given = [tf.TensorSpec(array.shape, array.dtype) for array in stored["variables"]]
    if len(specs) != len(given) or not all(map(tf.TensorSpec.is_compatible_with, specs, given)):
        raise Differs("its model or optimizer has other variables")
    step_description = fit.describe_step(fit.calls[0]) | {"shapes": shapes[0]}
    _require_same_first_step(fit, first_batch, records[0])
    fit.description |= step_description
    return epochs


def _require_same_first_step(fit: Fit, batch: Any, record: dict[str, Any]) -> None:
    assert fit.epochs
    before = [(handle, copies.read(handle)) for call in fit.calls for handle in call.read]
    try:
        for scheduler in fit.of_kind("LearningRateScheduler"):
            scheduler.on_epoch_begin(record["epoch"] - 1)
        fit.model.reset_metrics()
        figures = dict(fit.model.train_function.step(batch, fit.epochs.dataset.element_spec))
        figures["learning_rate"] = learning_rate(fit.model)  # It was logged after the step.
    finally:
        for handle, value in before:
            fit.keeper.variables.assign(handle, value)
    for name in ("loss", "learning_rate"):
        ours, theirs = figures.get(name), record.get(name)
        if ours is not None and theirs and not math.isclose(float(ours), theirs, rel_tol=_ROUNDING):
            raise Differs(f"its first step had a {name} of {theirs:.6g}, and not {float(ours):.6g}")


def _handles(fit: Fit) -> list[tf.Tensor]:
    """In the order in which format 1 stored them."""
    model = fit.model
    optimizers = [x for x in vars(model).values() if hasattr(x, "apply_gradients")]
    own = [*model.variables, *getattr(model, "metrics_variables", ())]
    own += [variable for optimizer in optimizers for variable in optimizer.variables]
    handles = [*(models.storage(v).handle for v in own), *(h for c in fit.calls for h in c.written)]
    return list({id(handle): handle for handle in handles}.values())


def _go_on(fit: Fit, stored: Snapshot, epochs: list[dict[str, Any]]) -> None:
    for handle, array in zip(_handles(fit), stored["variables"], strict=True):
        fit.keeper.variables.assign(handle, array.read())
    for callback in fit.callbacks.values():
        models.settle_direction(callback, fit.model.metrics)
    callback_memory.restore(fit.callbacks, deferred.read_all(stored["callbacks"]))
    progress, records = fit.progress, stored["log"]
    progress.epochs = [epoch | {"weights": None, "rate": None} for epoch in epochs]
    progress.is_over, progress.assignments = stored["place"][1] == len(epochs), None
    progress.logs = values.encode({k: float(v) for k, v in fit.model.get_metrics_result().items()})
    last = fit.feed.go_on(epochs, {}, progress.is_over)
    go_on_at(fit, fit.arguments["initial_epoch"] + len(epochs), last, stored["stopped"])
    fit.journal.begin(fit.description, first_lines=lambda: records, steps=len(records))
    fit.number, fit.is_logging = fit.journal.number, True
    fit.save(values.decode(progress.logs))
