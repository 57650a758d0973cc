"""Stock TensorFlow: Keras's `fit`, a loop around `strategy.run`, and an eager loop.

Under a strategy, neither keeps the promise: batch statistics are local, and replicas draw the same
noise.
"""

import on_keras
import tensorflow as tf


def strategy_for(trial):
    if len(trial.addresses) > 1:
        trial.use_tf_config()
        return tf.distribute.MultiWorkerMirroredStrategy()
    kind = "GPU" if tf.config.list_physical_devices("GPU") else "CPU"
    if kind == "CPU":
        logical = [tf.config.LogicalDeviceConfiguration()] * trial.devices
        (cpu,) = tf.config.list_physical_devices(kind)
        tf.config.set_logical_device_configuration(cpu, logical)
    names = [f"{kind}:{i}" for i in range(trial.devices)]
    return tf.distribute.MirroredStrategy(names) if names[1:] else tf.distribute.get_strategy()


def update(parts, losses_of, optimizer, batch):
    replicas = tf.distribute.get_strategy().num_replicas_in_sync
    with tf.GradientTape(persistent=len(parts) > 1) as tape:
        losses = losses_of(batch)
        losses = {name: on_keras.mean(losses[name]) / replicas for name in parts}
    pairs = []
    for name, part in parts.items():
        variables = part.trainable_variables
        pairs += zip(tape.gradient(losses[name], variables), variables, strict=True)
    optimizer.apply_gradients(pairs)
    return sum(losses.values())


class OwnStep(on_keras.OwnStep):
    def train_step(self, batch):
        return {"loss": update(self.parts, self.losses_of, self.optimizer, batch)}


def fit(trial, *, tuned=False, xla=False, own_devices=True):
    """Tuned, on one device, it runs several steps a call. Under a strategy, that fails."""
    workload, options = trial.workload, {}
    arrays = None if workload.name == "jpeg" else workload.arrays()
    trial.begin()
    if tuned and own_devices and trial.devices == 1:
        options = {"steps_per_execution": workload.steps_per_execution, "jit_compile": xla}
    with (strategy_for(trial) if own_devices else tf.distribute.get_strategy()).scope():
        model = on_keras.compiled(workload, OwnStep, **options)
    plain = arrays is not None and not workload.has_own_step
    on_keras.fit(trial, model, arrays if plain else on_keras.dataset(trial, arrays, tuned=tuned))


def loop(trial):
    """A `tf.function` called from Python for each batch, as TensorFlow's guide has it."""
    workload, step = trial.workload, trial.workload.step()
    arrays = None if workload.name == "jpeg" else workload.arrays()
    trial.begin()
    strategy = strategy_for(trial)
    with strategy.scope():
        model, optimizer = workload.keras_model(), workload.keras_optimizer()
        parts = on_keras.parts_of(model)
        on_keras.seed_the_noise()
        optimizer.build([v for part in parts.values() for v in part.trainable_variables])

    def on_replica(batch):
        return update(parts, lambda rows: step(model, rows, True), optimizer, batch)

    @tf.function
    def train(batch):
        return strategy.reduce("SUM", strategy.run(on_replica, (batch,)), None)

    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    rows = on_keras.dataset(trial, arrays, tuned=True).with_options(options)
    batches = strategy.experimental_distribute_dataset(rows)
    while True:
        for number, batch in enumerate(batches):
            trial.batch_begins(number)
            loss = train(batch)
            if number in (0, workload.steps - 1):
                float(loss)  # Waits for a GPU.
                trial.stepped()
        trial.epoch_ended()


def eager(trial):
    """A GradientTape loop with no `tf.function`, which reads each step's loss."""
    workload, step, arrays = trial.workload, trial.workload.step(), trial.workload.arrays()
    trial.begin()
    model, optimizer = workload.keras_model(), workload.keras_optimizer()
    batches = on_keras.dataset(trial, arrays, tuned=True)
    while True:
        for number, batch in enumerate(batches):
            trial.batch_begins(number)
            float(update({"loss": model}, lambda rows: step(model, rows, True), optimizer, batch))
            trial.stepped()
        trial.epoch_ended()
