"""Reads the machine code of kernels that were compiled for NVIDIA's cards."""

import re
import subprocess
import tempfile
from collections.abc import Iterator

import triton

_LINE = re.compile(r"^(\.L_\w+):|/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([^;]+);", re.M)
_PRODUCT = re.compile(r"[HIQ]G?MMA|UTC\w*MMA")
_REGISTERS = {".64": 2, ".WIDE": 2, ".M88.2": 2, ".MT88.2": 2, ".128": 4, ".M88.4": 4, ".MT88.4": 4}  # in a result


def disassembled(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _walk(listing: str) -> Iterator[list[str]]:
    """Each instruction by itself, and after a loop's last, its whole body."""
    code: list[str] = []
    labels: dict[str, int] = {}
    for label, instruction in _LINE.findall(listing):
        if label:
            labels[label] = len(code)
            continue
        code.append(instruction)
        yield [instruction]
        if (jump := re.match(r"BRA.*\((\.L_\w+)\)", instruction)) and jump[1] in labels:
            yield code[labels[jump[1]] :]


def hazards(listing: str) -> list[str]:
    """The instructions that overwrite an operand of one of Hopper's products before a wait has covered it.

    A `wgmma` reads its registers while the program goes on. The interpreter cannot show this fault, and on a card it
    gives wrong sums only now and then. Each loop is taken twice.
    """
    groups: list[set[int]] = [set()]  # the operands of each committed group of products, then of the open one
    found = []
    for instruction in (each for run in _walk(listing) for each in run):
        if re.match(r"[HIQ]GMMA", instruction):
            if operand := re.match(r"\S+ R\d+, R(\d+),", instruction):
                groups[-1] |= set(range(int(operand[1]), int(operand[1]) + 4))
            if "gsb0" in instruction:
                groups.append(set())
        elif wait := re.match(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)", instruction):
            groups = groups[-1 - int(wait[1], 16) :]
        elif write := re.match(r"(\S+) (?:P\w+, )?R(\d+),", instruction):
            count = max((count for suffix, count in _REGISTERS.items() if suffix in write[1]), default=1)
            if any(int(write[2]) + n in group for group in groups for n in range(count)):
                found.append(instruction)
    return found


def product_loop(listing: str) -> list[str]:
    """The innermost loop that uses the tensor cores."""
    loops = [run for run in _walk(listing) if len(run) > 1 and any(map(_PRODUCT.match, run))]
    return min(loops, key=len, default=[])
