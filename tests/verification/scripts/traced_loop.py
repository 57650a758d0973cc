"""No seed and no Keras."""

import tensorflow as tf

kernel = tf.Variable(tf.random.normal([4, 200]), name="kernel")
bias = tf.Variable(tf.zeros([200]), name="bias")


@tf.function
def step(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.nn.dropout(tf.nn.relu(x @ kernel + bias), 0.5) ** 2)
    for weight, gradient in zip((kernel, bias), tape.gradient(loss, (kernel, bias)), strict=True):
        weight.assign_sub(gradient)


for batch in tf.data.Dataset.from_tensor_slices(tf.random.normal([90, 4])).shuffle(90).batch(9):
    step(batch)
