"""Everything that a run knows, in one object. A checkpoint is this object and nothing else."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from samestep.cluster.mesh import Mesh
from samestep.compat import models
from samestep.errors import InputError
from samestep.runtime import copies, deferred, shards
from samestep.runtime.deferred import Deferred
from samestep.trainer.job import building, loss_scale
from samestep.trainer.job.building import LOSS
from samestep.trainer.job.options import Options


@dataclass
class Progress:
    """The part of the state that is not a variable."""

    step: int = 0
    epoch: int = 0  # Whole epochs done.
    position: int = 0  # Batches done in the current epoch.
    last_batch: str = ""  # Its digest, for a Dataset, whose order is not ours.
    rows: int = 0  # Over which the epoch's `totals` were taken.
    totals: dict[str, float] = field(default_factory=dict)
    skipped_steps: int = 0
    stuck_steps: int = 0  # Skipped in a row, for a cause that a smaller loss scale cannot cure.
    history: list[dict[str, Any]] = field(default_factory=list)
    callbacks: dict[str, dict[str, Any]] = field(default_factory=dict)
    finished: list[list[Any]] = field(default_factory=list)  # [epochs, steps, at step] of each fit.


class State:
    """The models, the optimizers, the metrics, the loss scale and the progress."""

    def __init__(
        self, model: Any, make_optimizer: Callable[[], Any] | None, options: Options, mesh: Mesh
    ) -> None:
        several = isinstance(model, Mapping)
        self.parts: dict[str, keras.Model] = dict(model) if several else {LOSS: model}
        self.model = building.Models(model) if several else model
        self.first_model = next(iter(self.parts.values()))  # The one that predicts and is saved.
        self.progress = Progress()
        self.job_metrics: Any = None
        self.trained: dict[str, list[keras.Variable]] = {}  # What each optimizer is built on.
        self._make_optimizer, self._mesh = make_optimizer, mesh
        # The weights as a finished `fit` left them, if those are not the last step's: the moving
        # average, or the best. Training goes on from the last step's.
        self.final: list[Deferred] | None = None
        made = self._new_optimizers()
        self.loss_scale = loss_scale.choose(options, made.values())
        self.optimizers = {name: loss_scale.unwrapped(one) for name, one in made.items()}

    def _new_optimizers(self) -> dict[str, keras.Optimizer]:
        if self._make_optimizer is None:
            return self._optimizers_of_the_model()
        example = "lambda: keras.optimizers.Adam()"
        made = building.call_factory("optimizer", self._make_optimizer, keras.Optimizer, example)
        if not isinstance(made, Mapping):
            self.parts = {LOSS: self.model}
            return {LOSS: made}
        if not set(made) <= set(self.parts):
            raise InputError(
                f"The optimizers are named {list(made)}, so the model factory must return a dict "
                "that has a model under each of those names."
            )
        return dict(made)

    def _optimizers_of_the_model(self) -> dict[str, keras.Optimizer]:
        """Those that the factory gave to `compile`. When they are needed anew, they are copied."""
        found = {
            LOSS if name == "optimizer" else name: value
            for name, value in vars(self.model).items()
            if isinstance(value, keras.Optimizer)
        }
        if self.trained:
            return {name: one.from_config(one.get_config()) for name, one in found.items()}
        return found

    def train_only(self, trained: dict[str, list[keras.Variable]]) -> bool:
        """Build the optimizers, and say whether the variables are others than before.

        If so, the optimizers start anew, as after another `compile`, but keep their learning rate.
        """
        if _ids(trained) == _ids(self.trained):
            return False
        if self.trained:
            for name, new in self._new_optimizers().items():
                old, self.optimizers[name] = self.optimizers[name], loss_scale.unwrapped(new)
                if isinstance(old.learning_rate, keras.Variable):
                    self.optimizers[name].learning_rate = old.learning_rate.numpy()
        self.trained = trained
        for name, variables in trained.items():
            self.optimizers[name].build(variables)
        shards.note_optimizers(self.optimizers.values())
        return True

    @property
    def metrics(self) -> list[keras.Metric]:
        of_layers = keras.Layer.metrics.fget(self.model)  # Without those of an earlier `compile`.
        return [*([self.job_metrics] if self.job_metrics is not None else []), *of_layers]

    def sections(self) -> dict[str, list[keras.Variable]]:
        return {
            "model": unique(self.model.variables),
            "metrics": unique(v for metric in self.metrics for v in metric.variables),
            "loss_scale": self.loss_scale.variables,
            **{f"optimizer:{name}": one.variables for name, one in self.optimizers.items()},
        }

    def digest(self) -> str:
        """The SHA-256 of the weights' bytes, after checking that all replicas have the same."""
        return copies.common_digest(
            self._mesh, list(map(models.storage, self.model.weights)), self.progress.step
        )

    def model_digest(self) -> str:
        """Of all the model's variables, as the first device has them."""
        return copies.digest(map(models.storage, self.sections()["model"]))

    def hold_final(self) -> None:
        """Keep the present weights as the final ones. None is copied until it is changed."""
        tensors = [models.storage(variable).read_value() for variable in self.sections()["model"]]
        self.final = [
            value.holding(tensor)
            for value, tensor in zip(self.snapshot()["variables"]["model"], tensors, strict=True)
        ]

    def assign_final(self) -> None:
        for variable, value in zip(self.sections()["model"], self.final or (), strict=False):
            variable.assign(value.read())

    def snapshot(self) -> dict[str, Any]:
        """The whole state, as a nest of plain values and arrays. It must be read before a step."""
        sections, trained = self.sections(), set(map(id, tf.nest.flatten(self.trained)))
        place = {id(v): i for i, v in enumerate(sections["model"])}

        def of(variable: keras.Variable) -> Deferred:
            frozen = id(variable) in place and id(variable) not in trained
            return shards.deferred_value(models.storage(variable).handle, frozen=frozen)

        return {
            "variables": {name: list(map(of, variables)) for name, variables in sections.items()},
            "trained": {name: [place[id(v)] for v in own] for name, own in self.trained.items()},
            "final": self.final,
            "progress": dataclasses.asdict(self.progress),
        }

    def join_shards(self) -> None:
        for optimizer in self.optimizers.values():
            for variable in optimizer.variables:
                shards.join(models.storage(variable).handle)

    def restore(self, snapshot: dict[str, Any], *, weights_only: bool = False) -> None:
        """All or nothing: no variable is assigned unless every one has its match."""
        saved, weights = snapshot["variables"], self.sections()["model"]
        _require_match("model", weights, saved["model"])
        sections = {"model": weights}
        final = snapshot.get("final")
        if weights_only:
            saved = {"model": final or saved["model"]}
        else:
            self.train_only({k: [weights[i] for i in v] for k, v in snapshot["trained"].items()})
            sections = self.sections()
            for name in sorted({*sections, *saved}):
                _require_match(name, sections.get(name, []), saved.get(name, []))
            self.progress = Progress(**deferred.read_all(snapshot["progress"]))
            self.final = deferred.held(final)
        for name, variables in sections.items():
            for variable, value in zip(variables, saved[name], strict=True):
                variable.assign(value.read())


def _require_match(
    section: str, variables: Sequence[keras.Variable], values: Sequence[Deferred]
) -> None:
    problem = None
    if len(variables) != len(values):
        problem = f"it has {len(values)} {section} variables and the job has {len(variables)}"
    for variable, value in zip(variables, values, strict=False):
        fits = tuple(variable.shape) == value.shape and variable.dtype == value.dtype
        if problem is None and not fits:
            problem = (
                f"{variable.path} is {variable.dtype}{tuple(variable.shape)}, but was saved as "
                f"{value.dtype}{value.shape}"
            )
    if problem:
        raise InputError(
            f"The checkpoint does not fit this job: {problem}. Build the job as it was, or use "
            "another run folder."
        )


def unique(variables: Iterable[keras.Variable]) -> list[keras.Variable]:
    return list({id(variable): variable for variable in variables}.values())


def _ids(trained: dict[str, list[keras.Variable]]) -> dict[str, list[int]]:
    return {name: [id(v) for v in variables] for name, variables in trained.items()}
