"""Giving the host's memory back to the system."""

import ctypes
import gc
import sys


def release_memory() -> None:
    """A graph is full of reference cycles."""
    gc.collect()
    trim()


def trim() -> None:
    """glibc keeps what is freed for the thread that had it, unless it is asked."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
