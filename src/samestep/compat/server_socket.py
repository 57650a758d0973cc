"""Deciding where TensorFlow's server listens, and whom it lets in.

TensorFlow gives gRPC the address 0.0.0.0, and has no setting for it. Changing the socket afterwards
would leave it open for a moment. So gRPC's calls of `bind` and `accept4` come here: a shared
library calls libc through a table of addresses, and those entries of the table are replaced.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import socket
import sys
from collections.abc import Callable, Iterator
from ctypes import (
    POINTER,
    c_char_p,
    c_int,
    c_size_t,
    c_uint,
    c_uint64,
    c_void_p,
    py_object,
    pythonapi,
)
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.compat import patching, versions

with versions.private_names():
    from tensorflow.python import _pywrap_tfe, pywrap_tfe

# From elf.h, for 64 bits. Sizes are in words of 8 bytes.
_DT_NULL, _DT_PLTRELSZ, _DT_STRTAB, _DT_SYMTAB, _DT_RELA, _DT_RELASZ = 0, 2, 5, 6, 7, 8
_DT_JMPREL = 23
_RELOCATION_WORDS, _SYMBOL_BYTES = 3, 24

_Bind = ctypes.CFUNCTYPE(c_int, c_int, c_void_p, c_uint, use_errno=True)
_Accept = ctypes.CFUNCTYPE(c_int, c_int, c_void_p, c_void_p, c_int, use_errno=True)


class _Library(ctypes.Structure):
    """The loader's `struct link_map`."""

    _fields_ = (
        ("base", c_size_t),
        ("path", c_char_p),
        ("dynamic", POINTER(c_uint64)),
        ("next", c_void_p),
    )


def is_possible() -> bool:
    return sys.platform == "linux" and all(map(_entries, (b"bind", b"accept4")))


@contextlib.contextmanager
def instead_of_its_own(
    listener: socket.socket, admits: Callable[[socket.socket], bool]
) -> Iterator[None]:
    """A server that starts in here on the port of `listener` gets `listener` itself.

    For as long as it runs, it sees only the connections that `admits` accepts.
    """
    libc, port = ctypes.CDLL(None, use_errno=True), listener.getsockname()[1]
    stock, stock_accept = _Bind(("bind", libc)), _Accept(("accept4", libc))

    def bind(descriptor: int, address: int, length: int) -> int:
        head = ctypes.string_at(address, 4)
        family, wanted = int.from_bytes(head[:2], sys.byteorder), int.from_bytes(head[2:], "big")
        if family not in (socket.AF_INET, socket.AF_INET6) or wanted != port:
            return stock(descriptor, address, length)
        return min(libc.dup3(listener.fileno(), descriptor, os.O_CLOEXEC), 0)

    def accept(descriptor: int, address: int, length: int, flags: int) -> int:
        while (new := stock_accept(descriptor, address, length, flags)) >= 0:
            with contextlib.suppress(Exception), socket.socket(fileno=new) as connection:
                is_ours = (
                    connection.family != socket.AF_UNIX and connection.getsockname()[1] == port
                )
                if not is_ours or admits(connection):
                    return connection.detach()
        return new

    listener.setblocking(False)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with contextlib.ExitStack() as undo:
        for entry in _entries(b"bind"):
            undo.callback(setattr, entry, "value", entry.value)
            _replace(entry, _Bind(bind))
        for entry in _entries(b"accept4"):
            _replace(entry, _Accept(accept))
        undo.enter_context(patching.overriding([(pywrap_tfe, "TFE_EnableCollectiveOps", _start)]))
        yield


def _start(_stock: Any, runtime: Any, server: bytes) -> None:
    """TensorFlow's own wrapper keeps the GIL until all workers have come, but `accept` needs it."""
    library = ctypes.CDLL(_pywrap_tfe.__file__)
    name_of = ctypes.PYFUNCTYPE(c_void_p, py_object)(("PyCapsule_GetName", pythonapi))
    unwrap = ctypes.PYFUNCTYPE(c_void_p, py_object, c_void_p)(("PyCapsule_GetPointer", pythonapi))
    pointer = unwrap(runtime, name_of(runtime))
    library.TF_NewStatus.restype, library.TF_Message.restype = c_void_p, c_char_p
    status = c_void_p(library.TF_NewStatus())
    library.TFE_EnableCollectiveOps(c_void_p(pointer), server, c_size_t(len(server)), status)
    code, message = library.TF_GetCode(status), library.TF_Message(status)
    library.TF_DeleteStatus(status)
    if code:
        raise tf.errors.UnknownError(None, None, message.decode(errors="replace"))


def _replace(entry: c_void_p, function: Any) -> None:
    page = c_void_p(ctypes.addressof(entry) // mmap.PAGESIZE * mmap.PAGESIZE)
    protect = ctypes.CDLL(None, use_errno=True).mprotect
    if protect(page, c_size_t(mmap.PAGESIZE), mmap.PROT_READ | mmap.PROT_WRITE):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    pythonapi.Py_IncRef(py_object(function))  # gRPC's threads outlive Python's data.
    entry.value = ctypes.cast(function, c_void_p).value


@functools.cache
def _entries(name: bytes) -> list[c_void_p]:
    """Where TensorFlow, or the libgrpc that conda gives it, keeps the address of a function."""
    found, address = [], ctypes.CDLL(None)._handle
    while address:
        library = _Library.from_address(address)
        if os.path.basename(library.path or b"").startswith((b"libtensorflow", b"libgrpc.")):
            found += _entries_of(library, name)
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
