"""What one call of `fit` is asked to do."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass

from samestep.data.feeds import Feed
from samestep.errors import InputError, SamestepWarning
from samestep.trainer.job.state import Progress


@dataclass(frozen=True, kw_only=True)
class Goal:
    """`epochs` and `steps` count from the start of the run, not of this call."""

    feed: Feed
    validation: Feed | None
    validation_steps: int | None
    epochs: int | None
    steps: int | None
    stop_after: int | None
    class_weight: Mapping[int, float] | None

    @property
    def target(self) -> list[int | None]:
        return [self.epochs, self.steps]

    @property
    def total_steps(self) -> int | None:
        per_epoch = self.feed.batches_per_epoch
        by_epochs = self.epochs * per_epoch if self.epochs is not None and per_epoch else None
        return min((n for n in (by_epochs, self.steps) if n is not None), default=None)

    def require_an_end(self) -> None:
        """Refuse data that would be read for ever, and warn if no epoch can end."""
        if self.validation and self.validation.endless and self.validation_steps is None:
            raise InputError(
                "The validation data never ends. Give `validation_steps`, or remove `.repeat()`."
            )
        if self.feed.endless and self.steps is None:
            raise InputError(
                "The data never ends. Remove its `.repeat()`, or give `steps_per_epoch`."
            )
        if self.feed.endless:
            warnings.warn(
                "The data never ends, so no epoch will: nothing is validated before the last "
                "step, and callbacks get no `on_epoch_end`. Give `steps_per_epoch`.",
                SamestepWarning,
                stacklevel=3,
            )

    def pauses_at(self, progress: Progress) -> bool:
        return self.stop_after is not None and progress.step >= self.stop_after


def has_reached(progress: Progress, target: list[int | None], *, exactly: bool = False) -> bool:
    """Whether a run has done the epochs or the steps of a target."""
    done = progress.epoch + (0.5 if progress.position else 0), progress.step
    pairs = [(a, b) for a, b in zip(done, target, strict=True) if b is not None]
    return any(a == b if exactly else a >= b for a, b in pairs)
