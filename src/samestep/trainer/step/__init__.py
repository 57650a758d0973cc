"""The mathematics of the Trainer's step: losses, randomness and the update."""
