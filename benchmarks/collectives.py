"""Count the all-reduces of a training step and their bytes, and predict efficiency.

    python benchmarks/collectives.py

The prediction also uses the kernel launches that launches.py counts.
"""

import samestep  # isort: skip

import keras
import launches
import numpy as np

from samestep.recipes.image import models as image_models

# Assumptions, not measurements. For each cluster: GPUs, seconds for a small all-reduce, and the
# bytes a second of the slowest link of the ring.
CLUSTERS = {"8 GPUs": (8, 50e-6, 100e9), "64 GPUs": (64, 200e-6, 12.5e9)}
COMPUTE = {"resnet18": 0.015, "resnet50": 0.130}  # Seconds that one GPU takes for its rows.
# A host's GPUs, its seconds for a launch, and its seconds for Keras's loop and the batch.
GPUS_OF_A_HOST, LAUNCH, LOOP = 8, 5e-6, 1e-3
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


def efficiency(sizes, compute, host, cluster):
    gpus, latency, bandwidth = cluster
    ring = 2 * (gpus - 1) / gpus * sum(sizes) / bandwidth
    return compute / max(compute + len(sizes) * latency + ring, host)


if __name__ == "__main__":
    for model, counts in launches.under_run(COMPUTE).items():
        *small, fused = sizes = sums_of_a_resnet(model, *launches.RESNETS[model])
        print(f"{model}: {len(small)} sums of {sum(small):,} bytes in all, and one of {fused:,}")
        each = counts["launches"] * LAUNCH
        hosts = {"side by side": LOOP + each, "in turn": LOOP + GPUS_OF_A_HOST * each}
        for how, host in hosts.items():
            print(f"  {counts['launches']:.0f} launches a GPU, {how}: {host * 1e3:.1f} ms")
            for name, cluster in CLUSTERS.items():
                both = (
                    efficiency(some, COMPUTE[model], host, cluster) for some in (sizes, [fused])
                )
                print(
                    "    predicted on {}: {:.0%}; with local batch norm {:.0%}".format(name, *both)
                )
    for rows, length in (4, 8), (16, 64):
        ids = np.random.default_rng(0).integers(WORDS, size=(rows, length))
        sent = sum(sums_of_a_step(language_model, ids, ids))
        print(f"A softmax over {WORDS:,} words, {ids.size:,} tokens: {sent:,} bytes")
