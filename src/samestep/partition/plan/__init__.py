"""Deciding where each tensor is and where each operation runs, and saying so as data."""
