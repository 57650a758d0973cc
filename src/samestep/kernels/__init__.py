"""Quicker kernels for Keras's optimizers and batch norm."""
