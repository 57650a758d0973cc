"""Eager training loops: each step is recorded as Python runs it, and then run as one function."""
