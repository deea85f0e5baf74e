"""Watches work that runs under a memory budget."""

import time

MIB = 2**20


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
