"""TensorFlow 1: the pure part of a `Session.run` is spread, and the session does the rest."""
