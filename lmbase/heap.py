"""Returns freed memory to the system. Otherwise glibc keeps the gaps between torch's aligned blocks."""

import ctypes
import gc
import mmap
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_IS_GLIBC = platform.libc_ver()[0] == "glibc"
_M_MMAP_THRESHOLD = -3  # from malloc.h
_MADV_PAGEOUT = 21  # from mman.h


def release_freed() -> None:
    if _IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def collecting_only_new() -> Iterator[None]:
    """The garbage collector skips the objects that exist now. Those of the imports take it most of a second."""
    if gc.get_freeze_count():  # The caller's program has frozen its own, and they must stay so.
        yield
        return
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def page_out(address: int, size: int) -> None:
    """Drops these pages of a mapped file from memory. They are read again when they are used."""
    if _IS_GLIBC:
        start = address - address % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + size - start), _MADV_PAGEOUT)


def release_when_freed(least_bytes: int) -> None:
    """From now on, a block of this size gets pages of its own. It is slower to allocate, but leaves no gap."""
    if _IS_GLIBC:
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, least_bytes)
