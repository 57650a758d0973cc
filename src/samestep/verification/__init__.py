"""`samestep verify`: a script's first steps under plain Python and under samestep, compared."""
