"""The door for new code: `samestep.Trainer`."""

from samestep.compat import versions

versions.require_recent_keras("The Trainer")
