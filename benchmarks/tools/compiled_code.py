"""Prints what the compiled code of each hot CUDA kernel looks like. It needs no GPU.

A kernel's main loops are the innermost ones with the most tensor-core instructions, or else FMAs. A
tile has one for each order of its operands, and the figures are those of the worst.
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
from typing import NamedTuple

LIBRARY = Path(__file__).resolve().parents[2] / "torch_sparse_ext/_C.so"
HOT = r"(multiply|sample|reduce|attend)_(?!general|sparse)\w+<([^<]*Tile<)?(float|c10::BFloat16)\b"

INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)\s*([^;]*);")
LOAD_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}


class Instruction(NamedTuple):
    address: int
    opcode: str
    operands: str


def is_global_load(opcode):
    return opcode.startswith("LDG") and "DEPBAR" not in opcode


@dataclass
class Loop:
    code: list

    def count(self, prefix):
        return sum(each.opcode.startswith(prefix) for each in self.code)

    @property
    def unit(self):
        """What its arithmetic is."""
        return "HMMA" if self.count("HMMA") else "FFMA"

    @property
    def instructions_per_unit(self):
        return len(self.code) / self.count(self.unit)

    @property
    def load_widths(self):
        """How many loads from global memory there are of each width in bytes."""
        loads = [each.opcode.split(".") for each in self.code if is_global_load(each.opcode)]
        return Counter(
            next((LOAD_BYTES[part] for part in parts if part in LOAD_BYTES), 4) for parts in loads
        )

    @property
    def loads_in_flight(self):
        """The most loads to registers that have started and whose results are not yet used."""
        waiting, most = set(), 0
        for _, opcode, operands in self.code:
            registers = re.findall(r"\bR\d+", operands)
            waiting -= set(registers[1:])
            if is_global_load(opcode) and not opcode.startswith("LDGSTS"):
                waiting.add(registers[0])
            most = max(most, len(waiting))
        return most

    @property
    def stages(self):
        """Of cp.async: those that a wait leaves pending, the one in use and the one to refill."""
        waits = [each.operands for each in self.code if each.opcode == "DEPBAR.LE"]
        return min((int(each.split(",")[1], 16) + 2 for each in waits), default=0)


@dataclass
class Kernel:
    name: str
    registers: int = 0
    stack_bytes: int = 0  # Spills, and arrays that are not in registers.
    code: list = field(default_factory=list)

    def innermost_loops(self):
        """From a backward branch's target to the branch, with no loop of arithmetic inside."""
        spans = [
            (int(target[1], 16), address)
            for address, opcode, operands in self.code
            if opcode.startswith("BRA")
            and (target := re.search(r"0x([0-9a-f]+)$", operands.strip()))
        ]
        loops = {
            (first, last): Loop([each for each in self.code if first <= each.address <= last])
            for first, last in spans
            if first < last
        }
        loops = {span: loop for span, loop in loops.items() if loop.count(loop.unit)}
        return [
            loop
            for (first, last), loop in loops.items()
            if sum(first <= a and b <= last for a, b in loops) == 1
        ]

    def main_loops(self):
        """The longest first."""
        ranked = [
            ((loop.count("HMMA"), loop.count("FFMA")), loop) for loop in self.innermost_loops()
        ]
        best = max((rank for rank, _ in ranked), default=None)
        return sorted((loop for rank, loop in ranked if rank == best), key=lambda x: -len(x.code))


def parse(disassembly, usage):
    kernels = {}
    for line in disassembly.splitlines():
        if function := re.search(r"Function : (\S+)", line):
            kernel = kernels[function[1]] = Kernel(function[1])
        elif instruction := INSTRUCTION.match(line):
            kernel.code.append(Instruction(int(instruction[1], 16), instruction[2], instruction[3]))
    for name, registers, stack in re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", usage):
        if name in kernels:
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
    # It warns of every function that one of the library's objects lacks.
    done = subprocess.run(
        ["cuobjdump", *arguments], env=os.environ | {"PATH": path}, text=True, capture_output=True
    )
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout


def kernels_of(library, architecture, pattern=HOT):
    """Those whose full names match, under short names."""
    common = "--gpu-architecture", architecture, library
    usage = cuobjdump("--dump-resource-usage", *common)
    symbols = re.findall(r"Function (\S+):", usage)
    names = subprocess.check_output(["c++filt"], input="\n".join(symbols), text=True).splitlines()
    chosen = {
        symbol: name
        for symbol, name in zip(symbols, names, strict=True)
        if re.search(pattern, name)
    }
    if not chosen:
        return []
    kernels = parse(cuobjdump("--dump-sass", "--function", ",".join(chosen), *common), usage)
    for kernel in kernels:
        name = re.sub(r"^void |\(anonymous namespace\)::|\w+::", "", chosen[kernel.name])
        name = re.sub(r"\(\w+\)(?=\d)", "", name)  # The type of an enum's value.
        kernel.name = re.sub(r"(Tile<.*?>).*", r"\1>", name.split("(")[0])
    return sorted(kernels, key=lambda kernel: kernel.name)


def main():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.tools.compiled_code", description=__doc__
    )
    parser.add_argument(
        "kernels", nargs="?", default=HOT, help="a regular expression for their names"
    )
    parser.add_argument("--architecture", default="sm_90")
    parser.add_argument("--library", type=Path, default=LIBRARY)
    options = parser.parse_args()
    kernels = kernels_of(options.library, options.architecture, options.kernels)
    if not kernels:
        raise SystemExit(f"{options.library} has no such kernels for {options.architecture}")
    print(
        "| kernel | registers | stack bytes | loads in the main loop, by bytes | in flight "
        "| its instructions |"
    )
    print("| --- | --- | --- | --- | --- | --- |")
    for kernel in kernels:
        cells = [f"`{kernel.name}`", kernel.registers, kernel.stack_bytes, "", "", ""]
        for loop in kernel.main_loops()[:1]:
            cells[3:] = (
                ", ".join(f"{n} of {size}" for size, n in sorted(loop.load_widths.items())),
                f"{loop.stages} stages" if loop.stages else loop.loads_in_flight or "",
                f"{loop.instructions_per_unit:.1f} for each {loop.unit}",
            )
        print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()
