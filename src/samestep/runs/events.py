"""TensorBoard events: scalars and images."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorboard.plugins.scalar.summary_v2 import scalar_pb

from samestep.errors import SamestepError


class Events:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with self._writing():
            self._writer = tf.summary.create_file_writer(str(folder))

    def scalars(self, step: int, figures: Mapping[str, Any], prefix: str) -> None:
        """In one operation. `tf.summary.scalar` takes half a millisecond for each."""
        summaries = b"".join(  # Joining serialized messages merges them.
            scalar_pb(f"{prefix}/{name}", value).SerializeToString()
            for name, value in figures.items()
            if isinstance(value, int | float)
        )
        with self._writing(), self._writer.as_default(step):
            tf.summary.experimental.write_raw_pb(summaries)

    def images(self, step: int, name: str, images: np.ndarray) -> None:
        with self._writing(), self._writer.as_default(step):
            tf.summary.image(name, images, max_outputs=len(images))

    def close(self) -> None:
        with contextlib.suppress(tf.errors.OpError):  # Do not hide the error that ends the run.
            self._writer.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError as error:
            raise SamestepError(
                f"Cannot write to {self._folder}: {error.message.splitlines()[0]}. What was saved "
                "before is intact. Free some disk space and run the same command again."
            ) from None
