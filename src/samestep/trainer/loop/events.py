"""TensorBoard events: scalars, and the first images that each replica was given."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorboard.plugins.scalar.summary_v2 import scalar_pb

from samestep.data.shards import Chunk
from samestep.errors import SamestepError
from samestep.partition.placement import Placement

_IMAGES = 4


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

    def first_images(self, step: int, chunk: Chunk, placement: Placement) -> None:
        """Seeing that they differ is the quickest proof that replicas do not share a batch."""
        for own, rows in zip(placement.slices, chunk.parts, strict=False):
            first, replica = tf.nest.flatten(rows)[0][0], placement.replica_of(own.number)
            is_image = first.shape.rank == 4 and first.shape[-1] in (1, 3)
            if is_image and first.dtype != tf.string and not own.turn:
                images = np.asarray(first[:_IMAGES])
                if images.dtype != np.uint8:
                    images = images.astype(np.float32) - images.min()
                    images /= images.max() or 1
                with self._writing(), self._writer.as_default(step):
                    tf.summary.image(f"input/replica_{replica}", images, max_outputs=_IMAGES)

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
