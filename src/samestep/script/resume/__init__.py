"""Running a script again, and leaving out the training that its run folder already holds."""
