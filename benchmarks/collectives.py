"""Count the all-reduces of a training step and their bytes, and predict efficiency from them.

python benchmarks/collectives.py
"""

import samestep  # isort: skip

import keras
import numpy as np

from samestep.recipes.image import models as image_models

# Assumptions, not measurements. For each cluster: GPUs, seconds for a small all-reduce, and the
# bytes a second of the slowest link of the ring.
CLUSTERS = {"8 GPUs": (8, 50e-6, 100e9), "64 GPUs": (64, 200e-6, 12.5e9)}
# Model, picture size, classes, and the seconds that one GPU is assumed to take for its rows.
JOBS = {
    "ResNet-18, 32 px": ("resnet18", 32, 100, 0.015),
    "ResNet-50, 224 px": ("resnet50", 224, 1000, 0.130),
}
WORDS = 30_000


def sums_of_a_step(model, x, y):
    """The bytes of each collective in the step that two replicas run."""
    trainer = samestep.Trainer(
        model=model,
        optimizer=keras.optimizers.SGD,
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        global_batch_size=len(x),
        devices=2,
    )
    trainer.fit((x, y), verbose=False)
    (program,) = trainer._steps._traced["train"][0].engine._programs.values()
    assert not program.plan.estimate(len(x)).gathers, "Rows are sent outside the collectives."
    return [collective.bytes for collective in program.collectives]


def sums_of_a_resnet(name, size, classes):
    x = np.random.default_rng(0).random((2, size, size, 3))
    return sums_of_a_step(lambda: image_models.build(name, 64, size, 3, classes), x, [0, 1])


def language_model():
    return keras.Sequential([keras.layers.Embedding(WORDS, 32), keras.layers.Dense(WORDS)])


def efficiency(sizes, compute, gpus, latency, bandwidth):
    ring = 2 * (gpus - 1) / gpus * sum(sizes) / bandwidth
    return compute / (compute + len(sizes) * latency + ring)


if __name__ == "__main__":
    for title, (*job, compute) in JOBS.items():
        *small, fused = sizes = sums_of_a_resnet(*job)
        print(f"{title}: {len(small)} sums of {sum(small):,} bytes in all, and one of {fused:,}")
        for name, cluster in CLUSTERS.items():
            both = (efficiency(some, compute, *cluster) for some in (sizes, [fused]))
            print("  predicted on {}: {:.0%}; with local batch norm {:.0%}".format(name, *both))
    for rows, length in (4, 8), (16, 64):
        ids = np.random.default_rng(0).integers(WORDS, size=(rows, length))
        sent = sum(sums_of_a_step(language_model, ids, ids))
        print(f"A softmax over {WORDS:,} words, {ids.size:,} tokens: {sent:,} bytes")
