"""Has Linux refuse any write that the overlay did not catch: from C code, or a child process."""

import ctypes
import os
import struct
import sys

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 1, 38
_WRITE, _REMOVE_OR_MAKE, _REFER, _TRUNCATE = 1 << 1, 0x1FF << 4, 1 << 13, 1 << 14


def version() -> int:
    """Of the kernel's Landlock; 0 if it has none."""
    if sys.platform != "linux":
        return 0
    return max(ctypes.CDLL(None).syscall(_CREATE_RULESET, None, 0, _ASK_VERSION), 0)


def allow_writes_only_in(folders: list[str]) -> None:
    """Holds for this thread and all that it starts. Does nothing before Linux 5.19."""
    if version() < 2:  # the first version forbids moving a file to another folder
        return
    libc = ctypes.CDLL(None)
    rights = _WRITE | _REMOVE_OR_MAKE | _REFER | (_TRUNCATE if version() >= 3 else 0)
    ruleset = libc.syscall(_CREATE_RULESET, struct.pack("=Q", rights), ctypes.c_size_t(8), 0)
    for folder in folders:
        descriptor = os.open(folder, os.O_RDONLY)
        libc.syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    libc.syscall(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
