"""`samestep.Trainer`: training from factories, with a run folder that resumes by itself."""

import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras

from samestep.cluster import progress, topology
from samestep.compat import patching
from samestep.data.feeds import DatasetFeed, Feed, FixedEpochs, open_feed
from samestep.data.sources import is_array
from samestep.errors import InputError, SamestepWarning
from samestep.partition import placement
from samestep.passes import recomputing
from samestep.runs import identity, saving
from samestep.runs.profile import Profile
from samestep.runs.run_folder import RunFolder
from samestep.runtime.budget import Budget
from samestep.storage.files import local_path
from samestep.trainer.job import building
from samestep.trainer.job.batches import unpack
from samestep.trainer.job.job import Job
from samestep.trainer.job.options import Options
from samestep.trainer.job.state import State
from samestep.trainer.job.steps import Steps
from samestep.trainer.loop import preprocessing
from samestep.trainer.loop.callbacks import Callbacks
from samestep.trainer.loop.chunks import Chunks
from samestep.trainer.loop.goal import Goal
from samestep.trainer.loop.inference import Inference
from samestep.trainer.loop.loop import Loop
from samestep.trainer.loop.recorder import Recorder
from samestep.trainer.loop.resuming import Resuming
from samestep.trainer.step.step import KerasStep, StepFunction, no_loss
from samestep.validation import whole


class Trainer:
    """Trains a Keras model to weights that do not depend on the number of devices or workers.

    Args:
        model: A function that returns a Keras model, or a dict of named models.
        optimizer: A function that returns a Keras optimizer, or a dict of them named as the
            models are. Not needed to evaluate or predict, or if the factory compiles the model.
        loss: As in Keras's `compile`.
        loss_weights: As in Keras's `compile`.
        step: In place of `loss`, a function `(model, batch, training)`, written for one device,
            that returns losses: a tensor, whose mean is taken, a
            `(values, weights)` tuple, a list of these to be added, or a dict of named ones.
        metrics: Names, or a function that returns Keras metrics.
        weighted_metrics: The same, for metrics that take the sample weights.
        global_batch_size: The rows in a step, over all devices and workers. Data that is already
            in batches needs none: its batches are the global batches.
        devices: How many to use on this worker. By default every GPU, else one CPU. With no GPU,
            this many logical CPU devices.
        micro_batches: Run each device's rows in this many parts, to save memory.
        virtual_devices: Define the job as this many slices of each batch. The weights then have
            the same bits on any number of devices up to that.
        shard_optimizer: Let each replica keep and update only its share of the optimizer's state
            (ZeRO stage 1), to save memory.
        shard_weights: Let each keep only its share of the weights and their gradients too (ZeRO
            stage 3).
        memory_per_device: What a step may use, in bytes or as in "12GiB". By default, all that is
            free. A step that needs more gets micro-batches or sharding by itself.
        precision: "float32", "mixed_float16", "mixed_bfloat16" or "float64".
        loss_scale: "dynamic", or a fixed number. "auto" is dynamic for mixed_float16.
        batch_norm: "global", or "local", which saves collectives and gives up the promise.
        jit_compile: Whether to use XLA. "auto" does where it pays, which is not in short runs.
        seed: Of the initial weights, the order of the data and every random layer.
        directory: The run folder, or an s3:// or gs:// URL. The same call again resumes from it.
        checkpoint_every: Steps between checkpoints. By default, ten minutes. One is also written
            at the end of each epoch.
        settings: More facts that define the job, as JSON. They are kept in `run.json`, and a
            folder or a worker with others is refused.
        verify: Whether the first call of each step is also run on one device, and compared.
    """

    def __init__(
        self,
        *,
        model: Callable[[], Any],
        optimizer: Callable[[], Any] | None = None,
        loss: Any = None,
        loss_weights: Any = None,
        step: Callable[[Any, Any, bool], Any] | None = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        global_batch_size: int | None = None,
        devices: int | None = None,
        micro_batches: int = 1,
        virtual_devices: int | None = None,
        shard_optimizer: bool = False,
        shard_weights: bool = False,
        memory_per_device: int | str | None = None,
        precision: str = "float32",
        loss_scale: str | float = "auto",
        batch_norm: str = "global",
        jit_compile: str | bool = "auto",
        seed: int = 0,
        directory: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        settings: Mapping[str, Any] | None = None,
        verify: bool = True,
    ) -> None:
        options = Options(
            global_batch_size=global_batch_size,
            resources=placement.Resources.checked(
                devices,
                micro_batches,
                virtual_devices,
                shard_optimizer,
                shard_weights,
                memory_per_device,
            ),
            precision=precision,
            loss_scale=loss_scale,
            batch_norm=batch_norm,
            jit_compile=jit_compile,
            seed=seed,
            checkpoint_every=checkpoint_every,
            verify=verify,
        )
        if step is not None and (loss is not None or metrics or loss_weights or weighted_metrics):
            raise InputError(
                "`step` takes the place of `loss` and `metrics`. To report a figure, return it "
                'from the step: {"loss": losses, "accuracy": is_right}.'
            )
        self._folder = None if directory is None else RunFolder(directory)
        placed = placement.connect(options.resources, local_statistics=batch_norm == "local")
        budget = Budget(options.resources.memory_per_device, lambda: placed, _say)
        if batch_norm == "local" and placed.mesh.size > 1 and not placed.virtual:
            warnings.warn(
                'With batch_norm="local", the result depends on the number of devices.',
                SamestepWarning,
                stacklevel=2,
            )
        with (
            building.precision(precision),
            building.seeded(options.seed),
            recomputing.enabled(),
            patching.overriding(budget.patches()),
        ):
            self._model = building.call_factory("model", model, keras.Model, "build_model")
            state = State(self._model, optimizer, options, placed.mesh)
            compiled_with = {
                "loss": loss,
                "loss_weights": loss_weights,
                "metrics": building.own_metrics(metrics),
                "weighted_metrics": building.own_metrics(weighted_metrics),
            }
            job = Job(options, state, self._step_for(step, state, compiled_with), placed, budget)

        self._job, self._steps, self._chunks = job, Steps(job), Chunks(placed)
        self._inference = Inference(job, self._steps)
        declared = {"settings": settings or {}, "optimizer": state.optimizers, **compiled_with}
        self._resuming = Resuming(job, self._folder, identity.plain(declared))
        self._feed: Feed | None = None
        self._preprocess = preprocessing.of(state.first_model, options.seed)
        # A `step` calls the model, and in Keras that applies no preprocessor either.
        self._preprocess_for_steps = None if step else self._preprocess

    def _step_for(self, step: Any, state: State, compiled_with: dict[str, Any]) -> Any:
        if step is not None:
            return StepFunction(step, self._model, state.parts)
        if isinstance(self._model, Mapping) and state.optimizers:
            raise InputError("Several models need a `step` that says how they are used together.")
        model = state.first_model
        own = model.compiled or any(
            building.overrides(model, m) for m in ("train_step", "compute_loss")
        )
        if own or compiled_with["loss"] is not None:
            return KerasStep(model, state.optimizers, **compiled_with)
        return StepFunction(no_loss, model, {building.LOSS: model})

    @property
    def model(self) -> Any:
        """What the factory returned: an ordinary Keras model, or the dict of them."""
        return self._model

    @property
    def optimizer(self) -> Any:
        """The optimizer, or the dict of them."""
        optimizers = self._job.state.optimizers
        return (
            optimizers[building.LOSS] if list(optimizers) == [building.LOSS] else optimizers or None
        )

    @property
    def is_chief(self) -> bool:
        """Whether this is the one worker that should print and write files."""
        return self._job.workers.is_chief

    def fit(
        self,
        data: Any,
        *,
        validation: Any = None,
        epochs: int | None = None,
        steps: int | None = None,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        shuffle: bool = True,
        class_weight: Mapping[int, float] | None = None,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        stop_after: int | None = None,
        profile: bool = False,
        verbose: bool = True,
    ) -> keras.callbacks.History:
        """Train until `epochs` or `steps` have been done in all, whichever comes first.

        Args:
            data: `(x, y)` or `(x, y, sample_weight)` as arrays, an object with `__len__` and
                `__getitem__` that gives such rows, a `tf.data.Dataset`, or a PyDataset.
            validation: Data to evaluate after each epoch.
            epochs: The total for the run, earlier calls included. Without `steps` either, 1.
            steps: The total for the run, earlier calls included.
            steps_per_epoch: End an epoch after this many steps, wherever in the data that is.
            validation_steps: Validate on this many batches only.
            shuffle: Whether each epoch has its own order. A Dataset keeps the order that it has.
            class_weight: As in Keras.
            callbacks: As in Keras.
            stop_after: Pause at this step, leaving the run unfinished.
            profile: Write a TensorBoard trace to the run folder, and print where the time goes.
            verbose: Whether to show progress on stderr.

        Returns:
            The history of the whole run, earlier calls and processes included.
        """
        job, state = self._job, self._job.state
        if not state.optimizers:
            raise InputError("To train, the Trainer needs an `optimizer`.")
        if profile and self._folder is None:
            raise InputError("To profile, the Trainer needs a `directory` for the trace.")
        hooks = Callbacks(callbacks or [], state, is_chief=self.is_chief)
        steps_per_epoch = whole("steps_per_epoch", steps_per_epoch, least=1, optional=True)
        goal = Goal(
            feed=self._for_steps(self._training_feed(data, shuffle, steps_per_epoch)),
            validation=None if validation is None else self._for_steps(self._open(validation)),
            validation_steps=whole("validation_steps", validation_steps, least=1, optional=True),
            epochs=whole(
                "epochs", 1 if epochs is steps is None else epochs, least=0, optional=True
            ),
            steps=whole("steps", steps, least=0, optional=True),
            stop_after=whole("stop_after", stop_after, least=0, optional=True),
            class_weight=class_weight,
        )
        goal.require_an_end()
        for feed in filter(None, (goal.feed, goal.validation)):
            job.build(feed)
        if not all(
            part.trainable_variables
            for name, part in state.parts.items()
            if name in state.optimizers
        ):
            raise InputError("The model has no trainable weights. Unfreeze a layer.")

        with contextlib.ExitStack() as lock:
            description = self._resuming.resume(goal, lock)
            if state.progress.position >= (goal.feed.batches_per_epoch or float("inf")):
                state.progress.position = 0  # Other, shorter data than in the last `fit`.
            loop = Loop(
                job=job,
                goal=goal,
                steps=self._steps,
                chunks=self._chunks,
                inference=self._inference,
                callbacks=hooks,
                recorder=Recorder(job, self._folder, description),
                profile=self._profile() if profile else None,
                verbose=verbose and self.is_chief,
            )
            with progress.training():
                epoch_figures = loop.run()
            self._save_to_folder(replace=not loop.passed_over)

        history = keras.callbacks.History()
        history.on_train_begin()
        for epoch, figures in enumerate(epoch_figures):
            history.epoch.append(epoch)
            for name, value in figures.items():
                history.history.setdefault(name, []).append(value)
        return history

    def evaluate(self, data: Any, *, steps: int | None = None) -> dict[str, Any]:
        """Return the loss and metrics over `data`, or its first `steps` batches.

        All workers must call it.
        """
        feed = self._for_steps(self._open(data))
        self._job.build(feed)
        self._resuming.load_weights(on_all_workers=True)
        return self._inference.evaluate(feed, whole("steps", steps, least=1, optional=True))

    def predict(self, x: Any) -> Any:
        """Return the (first) model's outputs as NumPy arrays, with rows in the order of `x`."""
        whole_input = isinstance(x, tuple | Mapping) or is_array(x)
        if isinstance(x, list):  # Several inputs, as in Keras, or the rows of one.
            inputs = getattr(self._job.state.first_model, "inputs", None) or x
            whole_input = len(x) == len(inputs) and all(map(is_array, x))
        feed = self._open((x,) if whole_input else x)
        if feed.endless:
            raise InputError("The Dataset to predict on never ends. Remove its `.repeat()`.")
        feed = preprocessing.applied(self._preprocess, feed)
        self._job.build_to_predict(unpack(feed.example())[0])
        self._resuming.load_weights(on_all_workers=False)
        return self._inference.predict(feed)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the (first) model as a `.keras` file, after checking that it loads unchanged."""
        if local_path(path).suffix != ".keras":
            raise InputError(f"{path} must end in .keras.")
        if self.is_chief:
            with self._job.scope():
                saving.save(self._job.state.first_model, Path(path), self._job.example_input)

    def _profile(self) -> Profile | None:
        return (
            Profile(self._folder.path / "tensorboard") if self._folder and self.is_chief else None
        )

    def _for_steps(self, feed: Feed) -> Feed:
        return preprocessing.applied(self._preprocess_for_steps, feed)

    def _open(self, data: Any, seed: int | None = None) -> Feed:
        takes_x = isinstance(self._job.step, KerasStep) or not self._job.state.optimizers
        takes_x &= self._preprocess is None
        inputs = getattr(self._job.state.first_model, "inputs", None) if takes_x else None
        ranks = [len(one.shape) for one in inputs or []]
        return open_feed(data, self._job.options.global_batch_size, seed=seed, input_ranks=ranks)

    def _training_feed(self, data: Any, shuffle: bool, steps_per_epoch: int | None) -> Feed:
        """A Dataset's feed is kept from one `fit` to the next: it counts the epochs opened."""
        if not (isinstance(self._feed, DatasetFeed) and self._feed.dataset is data):
            self._feed = self._open(data, self._job.options.seed if shuffle else None)
        return FixedEpochs(self._feed, steps_per_epoch) if steps_per_epoch else self._feed

    def _save_to_folder(self, *, replace: bool) -> None:
        if self._folder is None or not self._job.state.progress.step:
            return
        path = self._folder.path / "model.keras"
        try:
            if replace or not path.exists():
                self.save(path)
        except InputError as error:  # The weights are safe in the checkpoint.
            warnings.warn(str(error), SamestepWarning, stacklevel=3)


def _say(text: str) -> None:
    if topology.is_chief():
        print(f"samestep: {text}", file=sys.stderr)
