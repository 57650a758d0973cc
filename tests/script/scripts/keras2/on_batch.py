"""A GAN in which the joined model's critic is frozen."""

import numpy as np
from older import dense2, keras2

generator, critic = dense2(6), dense2(1)
critic.compile("sgd", "mse")
critic.trainable = False
joined = keras2.Sequential([generator, critic])
joined.compile("sgd", "mse")
for _ in range(3):
    noise = np.random.normal(size=(23, 6))
    critic.train_on_batch(generator.predict(noise, verbose=0), np.zeros(23))
    joined.train_on_batch(noise, np.ones(23))
result = [generator.weights, critic.weights]
