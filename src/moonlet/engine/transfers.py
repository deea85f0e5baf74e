"""Runs the KV connectors between steps, so that pages move between the caches and their slower tiers."""

import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, wait

from moonlet.cache.connector import READ_TIMEOUT_SECONDS, OffloadingConnector

_POLL_SECONDS = 0.002  # The longest that a command waits for an engine that has only transfers to do.


def transfer_pages(connectors: Sequence[OffloadingConnector], idle: bool) -> bool:
    """Returns whether there may be more work. If the engine is otherwise `idle`, it waits a moment for the tiers."""
    unblocked = [connector.transfer() for connector in connectors]
    pending = [future for connector in connectors for future in connector.pending]
    if pending and idle:
        wait(pending, _POLL_SECONDS, FIRST_COMPLETED)
    return bool(pending) or any(unblocked)


def store_remaining_pages(connectors: Sequence[OffloadingConnector]) -> None:
    """Stores what is left, so that an orderly end loses nothing."""
    deadline = time.monotonic() + READ_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        for connector in connectors:
            connector.flush()
        if not transfer_pages(connectors, idle=True):
            break
