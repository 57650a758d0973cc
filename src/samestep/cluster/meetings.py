"""How far this worker has come. All workers have the same meetings, in the same order."""

begun = 0
ended = 0
