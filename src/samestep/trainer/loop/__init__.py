"""The Trainer's loop, with its callbacks, progress and evaluation."""
