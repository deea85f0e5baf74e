"""Picks the fastest backend that works on this machine."""

import logging

from moonlet.errors import LoadError
from moonlet.kernels.cpu.backend import Native
from moonlet.kernels.cpu.library import Library, usable_instruction_sets
from moonlet.kernels.interface import Ops
from moonlet.kernels.reference import Reference
from moonlet.kernels.selftest import failing_ops

log = logging.getLogger(__name__)


def choose_backend(wanted: str, exact: bool, threads: int) -> Ops:
    """`wanted` is "auto", "reference" or an instruction set. Only "auto" falls back, and says so."""
    if wanted == "reference":
        return Reference(exact)
    try:
        usable = usable_instruction_sets()
    except OSError as error:
        usable, fault = [], f"The native kernels did not load ({error})"
    else:
        fault = f"This processor cannot run the {wanted} kernels; it has {', '.join(usable)}"

    for name in usable if wanted == "auto" else [name for name in usable if name == wanted]:
        try:
            ops = Native(Library(name), exact, threads)
            if not (failed := failing_ops(ops)):
                if name != usable[0] and wanted == "auto":
                    log.warning(f"{fault}; using the {name} kernels.")
                return ops
            fault = f"The {name} kernels failed their self-test ({', '.join(failed)})"
        except OSError as error:
            fault = f"The {name} kernels did not load ({error})"

    if wanted != "auto":
        raise LoadError(f"{fault}.")
    log.warning(f"{fault}; using the slow reference kernels. Reinstall moonlet with a C++ compiler to fix this.")
    return Reference(exact)
