"""How the processes of a split model find each other: sockets, and torch's key-value store."""

import logging
import socket
import time
from typing import Any, NamedTuple

import torch

from moonlet.common.errors import LoadError

log = logging.getLogger(__name__)

dist: Any = torch.distributed  # its classes are missing from the stubs, and from builds without them

JOIN_SECONDS = 1800  # for the other machines to be started


class Rendezvous(NamedTuple):
    store: Any
    local_address: str  # at which the other machines can reach this one


def listen(flag: str, address: str, port: int) -> socket.socket:
    try:
        return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise LoadError(f"Cannot listen on {flag} {address} port {port} ({error}).") from None


def connect(name: str, address: str, port: int) -> socket.socket:
    """Waits for the other side to be started."""
    deadline = time.monotonic() + JOIN_SECONDS
    logged = False
    while True:
        try:
            return socket.create_connection((address, port), 5)
        except OSError as error:
            if time.monotonic() > deadline or isinstance(error, socket.gaierror):
                raise LoadError(f"Cannot reach {name} at {address} port {port} ({error}).") from None
        if not logged:
            log.warning(f"Waiting for {name} at {address} port {port}.")
            logged = True
        time.sleep(0.5)


def open_store(flag: str, address: str, port: int) -> Rendezvous:
    """The store gets a socket of ours, because its own would listen on every interface."""
    listener = listen(flag, address, port)
    address, port = listener.getsockname()[:2]
    store = dist.TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    return Rendezvous(store, address)


def find_store(address: str, port: int) -> Rendezvous:
    with connect("rank 0", address, port) as probe:
        return Rendezvous(dist.TCPStore(address, port), probe.getsockname()[0])
