"""Open pictures for the image classifier and the GAN, and warn of those that need attention."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from samestep.formats.images import Images, open_images
from samestep.recipes.run import Run
from samestep.recipes.training import warn_of_skipped, warn_with_list

GUESS_RANGE = "guess_pixel_range"
"""The setting for `pictures.read`. Runs stored by version 0.1.0 lack it, which means False."""


def as_trained(run: Run) -> dict[str, Any]:
    """The options that read pictures as the run's training data was read."""
    settings = run.settings
    return {
        "size": settings["image_size"],
        "channels": settings["channels"],
        "guess_range": bool(settings.get(GUESS_RANGE)),
    }


def read(path: Path, *, guess_range: bool | None, **options: Any) -> Images:
    """`options` are those of `open_images`."""
    images = open_images(path, guess_range=bool(guess_range), **options)
    warn_of_skipped(path, images.skipped)
    warn_of_rescaled(images.rescaled, guess_range)
    return images


def warn_of_rescaled(names: Sequence[str], guess_range: bool | None) -> None:
    outcome = (
        "Each was scaled by the range that its own values use, so if brightness matters between "
        "pictures"
        if guess_range
        else "This run reads them on a fixed scale, as it was trained. They may be all black or "
        "white, so unless it was trained on such pictures"
    )
    warn_with_list(
        f"{len(names)} picture(s) have more than 8 bits and an unusual range of values. {outcome}, "
        "convert them to 8 bits yourself:",
        names,
    )
