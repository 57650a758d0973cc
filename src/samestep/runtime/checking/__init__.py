"""The first call of each traced function is also run whole, and the two results are compared."""
