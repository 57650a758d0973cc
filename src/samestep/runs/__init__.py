"""Keeping a run, for the Trainer and for scripts: its folder, log, checkpoints and seed."""
