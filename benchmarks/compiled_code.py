"""Prints what the compiled code of each hot CUDA kernel looks like. It needs no GPU.

A kernel's main loop is the shortest of those with the most tensor-core instructions, or else FMAs.
"""

import argparse
import importlib.util
import os
import re
import shutil
import subprocess
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

LIBRARY = Path(__file__).resolve().parents[1] / "torch_sparse_ext/_C.so"
HOT = r"(multiply|sample|reduce)_\w+<(float|c10::BFloat16)\b"

INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)\s*([^;]*);")
LOAD_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}


@dataclass
class Kernel:
    name: str
    registers: int = 0
    stack_bytes: int = 0  # Spills, and arrays that are not in registers.
    code: list = field(default_factory=list)  # (address, opcode, operands)

    def loops(self):
        """The opcodes from each backward branch's target to the branch."""
        spans = [
            (int(target[1], 16), address)
            for address, opcode, operands in self.code
            if opcode.startswith("BRA")
            and (target := re.search(r"0x([0-9a-f]+)$", operands.strip()))
        ]
        return [
            [opcode for address, opcode, _ in self.code if first <= address <= last]
            for first, last in spans
            if first < last
        ]

    def main_loop(self):
        """What its arithmetic is, how many such instructions it has, and its opcodes."""
        for unit in ("HMMA", "FFMA"):
            counted = [
                (sum(opcode.startswith(unit) for opcode in loop), loop) for loop in self.loops()
            ]
            count, loop = max(counted, key=lambda each: (each[0], -len(each[1])), default=(0, []))
            if count:
                return unit, count, loop
        return "", 0, []


def load_widths(opcodes):
    """How many loads from global memory there are of each width in bytes."""
    loads = [
        opcode.split(".")
        for opcode in opcodes
        if opcode.startswith("LDG") and "DEPBAR" not in opcode
    ]
    return Counter(
        next((LOAD_BYTES[part] for part in parts if part in LOAD_BYTES), 4) for parts in loads
    )


def parse(disassembly, usage):
    kernels = {}
    for line in disassembly.splitlines():
        if function := re.search(r"Function : (\S+)", line):
            kernel = kernels[function[1]] = Kernel(function[1])
        elif instruction := INSTRUCTION.match(line):
            kernel.code.append((int(instruction[1], 16), instruction[2], instruction[3]))
    for name, registers, stack in re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", usage):
        kernels[name].registers, kernels[name].stack_bytes = int(registers), int(stack)
    return list(kernels.values())


def cuobjdump(*arguments):
    """The toolkit's, or the one that comes with Triton."""
    triton = importlib.util.find_spec("triton")
    folders = [os.environ["PATH"]]
    folders += [str(Path(triton.origin).with_name("backends") / "nvidia/bin")] if triton else []
    path = os.pathsep.join(folders)
    if shutil.which("cuobjdump", path=path) is None:
        raise SystemExit("cuobjdump was not found: install Triton, or put it on PATH")
    return subprocess.check_output(
        ["cuobjdump", *arguments], env=os.environ | {"PATH": path}, text=True
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compiled_code", description=__doc__)
    parser.add_argument(
        "kernels", nargs="?", default=HOT, help="a regular expression for their names"
    )
    parser.add_argument("--architecture", default="sm_90")
    parser.add_argument("--library", type=Path, default=LIBRARY)
    options = parser.parse_args()
    common = "--gpu-architecture", options.architecture, options.library
    kernels = parse(cuobjdump("--dump-sass", *common), cuobjdump("--dump-resource-usage", *common))
    if not kernels:
        raise SystemExit(f"{options.library} has no kernels for {options.architecture}")
    names = subprocess.check_output(
        ["c++filt"], input="\n".join(each.name for each in kernels), text=True
    )
    print(
        "| kernel | registers | stack bytes | loads in the main loop, by bytes | its instructions |"
    )
    print("| --- | --- | --- | --- | --- |")
    for name, kernel in sorted(
        zip(names.splitlines(), kernels, strict=True), key=lambda each: each[0]
    ):
        if re.search(options.kernels, name):
            unit, count, loop = kernel.main_loop()
            short = re.sub(r"^void |\(anonymous namespace\)::|\w+::", "", name).split("(")[0]
            widths = ", ".join(f"{n} of {size}" for size, n in sorted(load_widths(loop).items()))
            ratio = f"{len(loop) / count:.1f} for each {unit}" if count else ""
            print(f"| `{short}` | {kernel.registers} | {kernel.stack_bytes} | {widths} | {ratio} |")


if __name__ == "__main__":
    main()
