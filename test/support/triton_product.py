"""A matrix product whose use of tensor cores is Triton's work, not ours."""

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

SIDE = 64
THREADS = 128


@triton.jit
def product(a, b, out, depth, side: tl.constexpr, step: tl.constexpr):
    free, inner = tl.arange(0, side), tl.arange(0, step)
    sums = tl.zeros((side, side), tl.float32)
    for first in range(0, depth, step):
        left = tl.load(a + free[:, None] * depth + first + inner[None, :])
        right = tl.load(b + (first + inner[:, None]) * side + free[None, :])
        sums += tl.dot(left, right)
    tl.store(out + free[:, None] * side + free[None, :], sums)


def compiled_for_sm_80(dtype):
    """The PTX and its bytes of shared memory. This needs no GPU."""
    pointer = {torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.float32: "*fp32"}[dtype]
    constants = {"side": SIDE, "step": 32}
    types = {"a": pointer, "b": pointer, "out": "*fp32", "depth": "i32"}
    aligned = {(place,): [["tt.divisibility", 16]] for place in range(len(types))}
    kernel = triton.compile(
        triton.compiler.ASTSource(
            product, types | dict.fromkeys(constants, "constexpr"), constants, aligned
        ),
        target=GPUTarget("cuda", 80, 32),
        options={"num_warps": THREADS // 32, "num_stages": 3},
    )
    return kernel.asm["ptx"], kernel.metadata.shared
