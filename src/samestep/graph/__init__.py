"""A traced `tf.function` as plain Python objects: reading it, changing it, and running it."""
