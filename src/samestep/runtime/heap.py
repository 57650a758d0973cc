"""Giving the host's memory back to the system."""

import ctypes
import gc
import sys


def release_memory() -> None:
    """A graph is full of reference cycles, and glibc keeps what is freed unless it is asked."""
    gc.collect()
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
