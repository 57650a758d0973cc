"""What every `samestep train` does alike: make the Trainer, fit, and write the report."""

import json
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import keras

from samestep.cluster import mesh, topology, workers
from samestep.errors import SamestepWarning
from samestep.recipes.divergence import Divergence
from samestep.recipes.options import TrainingOptions
from samestep.report import curves, page, runs
from samestep.runs.description import read_description
from samestep.storage import working_copy
from samestep.trainer.trainer import Trainer

_NAMED_IN_A_WARNING = 20


class Training:
    """One `samestep train`. Make it before any tensor, because it sets up the devices.

    A run that is resumed keeps the defaults that it began with, even if samestep's have changed.
    """

    def __init__(
        self, recipe: str, options: TrainingOptions, *, batch_size: int, epochs: int
    ) -> None:
        self.recipe, self.options = recipe, options
        self.batch_size = options.batch_size or batch_size
        self.epochs = None if options.steps else options.epochs or epochs
        mesh.connect(options.devices, repeatable=options.virtual_devices is not None)
        self._stored = json.loads(workers.current().on_chief(self._read_stored_job))
        self._divergence_note = ""

    def _read_stored_job(self) -> bytes:
        out = self.options.out
        working_copy.fetch(out)
        job = read_description(out)["job"] if (out / "run.json").exists() else {}
        is_ours = job.get("settings", {}).get("recipe") == self.recipe
        return json.dumps(job if is_ours else {}).encode()

    def stored_or(self, setting: str, default: Any) -> Any:
        """`default` for a new run. For a resumed one, its setting, or None if it has none."""
        return self._stored["settings"].get(setting) if self._stored else default

    def choose_optimizer(
        self, default: str, learning_rates: Mapping[str, float]
    ) -> tuple[str, float]:
        """The optimizer's name and peak learning rate: the user's, the stored ones, or these."""
        configs = self._stored.get("optimizer") or {}
        stored = next((config["class"].lower() for config in configs.values()), None)
        name = self.options.optimizer or stored or default
        rate = self.options.learning_rate or (name == stored and self.stored_or("learning_rate", 0))
        self._optimizer = name, rate or learning_rates["sgd" if name == "sgd" else "adam"]
        return self._optimizer

    def total_steps(self, steps_per_epoch: int) -> int:
        return self.options.steps or (self.epochs or 1) * steps_per_epoch

    def trainer(self, settings: Mapping[str, Any], **arguments: Any) -> Trainer:
        """`settings` are the recipe's own. They are kept in run.json, and `Run` gives them back."""
        options = self.options
        return Trainer(
            global_batch_size=self.batch_size,
            devices=options.devices,
            micro_batches=options.micro_batches,
            virtual_devices=options.virtual_devices,
            shard_optimizer=options.shard_optimizer,
            shard_weights=options.shard_weights,
            memory_per_device=options.memory_per_device,
            precision=options.precision,
            seed=options.seed,
            directory=options.out,
            checkpoint_every=options.checkpoint_every,
            settings={"recipe": self.recipe, **settings},
            **arguments,
        )

    def fit(
        self,
        trainer: Trainer,
        data: Any,
        *,
        untrained_loss: float,
        validation: Any = None,
        callbacks: Sequence[keras.callbacks.Callback] = (),
    ) -> None:
        """Train, and warn if the loss rises far above `untrained_loss`."""
        divergence = Divergence(untrained_loss, *self._optimizer)
        trainer.fit(
            data,
            validation=validation,
            epochs=self.epochs,
            steps=self.options.steps,
            callbacks=[*callbacks, divergence],
            stop_after=self.options.stop_after,
            profile=self.options.profile,
            verbose=not self.options.quiet,
        )
        if trainer.is_chief:
            self._divergence_note = divergence.review(runs.read_metrics(self.options.out))

    def report(
        self, subtitle: str, headline: Mapping[str, Any], sections: Sequence[page.Section]
    ) -> None:
        """Write report.html: the training curves, the recipe's sections, and the settings."""
        out = self.options.out
        settings = runs.flatten(read_description(out))
        rows = [[name, str(value)] for name, value in settings.items() if len(str(value)) < 200]
        page.write(
            out / "report.html",
            title=out.resolve().name,
            subtitle=f"{subtitle} {self._divergence_note}".strip(),
            headline=headline,
            sections=[
                curves.section(runs.read_metrics(out)),
                *sections,
                page.Section("Settings", table=page.Table(["setting", "value"], rows)),
            ],
        )
        working_copy.upload(out)
        say(
            self.options,
            working_copy.with_urls(f"Wrote {out / 'model.keras'} and {out / 'report.html'}."),
        )


def say(options: TrainingOptions, text: str) -> None:
    """Print a line of progress, on the chief only."""
    if topology.is_chief() and not options.quiet:
        print(text, file=sys.stderr, flush=True)


def warn_of_skipped(path: Path, skipped: Sequence[str]) -> None:
    warn_with_list(f"Skipped {len(skipped)} in {path}:", skipped)


def warn_with_list(message: str, items: Sequence[str]) -> None:
    """If there are any items, warn on the chief, and list the first of them."""
    if items and topology.is_chief():
        shown = [
            item if item.isprintable() else ascii(item) for item in items[:_NAMED_IN_A_WARNING]
        ]
        if len(items) > len(shown):
            shown.append(f"and {len(items) - len(shown)} more")
        warnings.warn("\n  ".join([message, *shown]), SamestepWarning, stacklevel=2)
