"""The door for new code: `samestep.Trainer`."""
