"""Gives freed memory back to the system."""

import ctypes


def trim_heap() -> None:
    """glibc keeps what a burst has freed, in a heap for each thread, until it is asked. Other C libraries do not."""
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if malloc_trim:
        malloc_trim(0)
