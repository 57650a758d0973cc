"""Making TensorFlow's server listen on a socket of ours.

TensorFlow gives gRPC the address 0.0.0.0, and has no setting for it. Changing the socket afterwards
would leave it open for a moment. So while the server starts, gRPC's call of `bind` comes here: a
shared library calls libc through a table of addresses, and one entry of that table is replaced.
"""

import contextlib
import ctypes
import mmap
import os
import socket
import sys
from collections.abc import Iterator
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

import numpy as np

# From elf.h, for 64 bits. Sizes are in words of 8 bytes.
_DT_NULL, _DT_PLTRELSZ, _DT_STRTAB, _DT_SYMTAB, _DT_RELA, _DT_RELASZ = 0, 2, 5, 6, 7, 8
_DT_JMPREL = 23
_RELOCATION_WORDS, _SYMBOL_BYTES = 3, 24

_Bind = ctypes.CFUNCTYPE(c_int, c_int, c_void_p, c_uint, use_errno=True)


class _Library(ctypes.Structure):
    """The loader's `struct link_map`."""

    _fields_ = (
        ("base", c_size_t),
        ("path", c_char_p),
        ("dynamic", POINTER(c_uint64)),
        ("next", c_void_p),
    )


def is_possible() -> bool:
    return sys.platform == "linux" and bool(_entries())


@contextlib.contextmanager
def instead_of_its_own(listener: socket.socket) -> Iterator[None]:
    """In here, a gRPC server that binds the port of `listener` gets `listener` itself."""
    libc, port = ctypes.CDLL(None, use_errno=True), listener.getsockname()[1]
    stock = _Bind(("bind", libc))

    def bind(descriptor: int, address: int, length: int) -> int:
        head = ctypes.string_at(address, 4)
        family, wanted = int.from_bytes(head[:2], sys.byteorder), int.from_bytes(head[2:], "big")
        if family not in (socket.AF_INET, socket.AF_INET6) or wanted != port:
            return stock(descriptor, address, length)
        return min(libc.dup3(listener.fileno(), descriptor, os.O_CLOEXEC), 0)

    listener.setblocking(False)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    ours = _Bind(bind)
    with contextlib.ExitStack() as undo:
        for entry in _entries():
            page = c_void_p(ctypes.addressof(entry) // mmap.PAGESIZE * mmap.PAGESIZE)
            if libc.mprotect(page, c_size_t(mmap.PAGESIZE), mmap.PROT_READ | mmap.PROT_WRITE):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            undo.callback(setattr, entry, "value", entry.value)
            entry.value = ctypes.cast(ours, c_void_p).value
        yield


def _entries() -> list[c_void_p]:
    """Where the address of `bind` is kept by TensorFlow, or by the libgrpc that conda gives it."""
    found, address = [], ctypes.CDLL(None)._handle
    while address:
        library = _Library.from_address(address)
        if os.path.basename(library.path or b"").startswith((b"libtensorflow", b"libgrpc.")):
            found += _entries_of(library, b"bind")
        address = library.next
    return found


def _entries_of(library: _Library, name: bytes) -> list[c_void_p]:
    tags: dict[int, int] = {}
    at = 0
    while library.dynamic[at] != _DT_NULL:
        tags[library.dynamic[at]] = library.dynamic[at + 1]
        at += 2

    def symbol(number: Any) -> bytes:
        offset = c_uint.from_address(tags[_DT_SYMTAB] + int(number) * _SYMBOL_BYTES).value
        return ctypes.string_at(tags[_DT_STRTAB] + offset)

    found = []
    for start, size in ((_DT_JMPREL, _DT_PLTRELSZ), (_DT_RELA, _DT_RELASZ)):
        if start in tags:
            words = np.frombuffer(ctypes.string_at(tags[start], tags[size]), np.uint64)
            offsets, numbers = words[::_RELOCATION_WORDS], words[1::_RELOCATION_WORDS] >> 32
            named = [number for number in np.unique(numbers) if symbol(number) == name]
            found += [library.base + int(offset) for offset in offsets[np.isin(numbers, named)]]
    return [c_void_p.from_address(address) for address in found]
