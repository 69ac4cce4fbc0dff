"""Calls whose cost must follow their entries and their result. test_cost.py runs this as a program.

Each comes with the megabytes of address space that it may add, which also counts kernels' scratch.
"""

import contextlib
import functools
import json
import operator
import re
import resource
import warnings
from pathlib import Path

import torch

import torch_sparse_ext as tse
from calls import as_leaf, convert, from_triplets
from oracle import BLOCKED, BSR, COLUMN_MAJOR, COMPRESSED, COO, CSC, CSR
from strategies import KINDS, kind_name

MB = 2**20


def process_bytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


@contextlib.contextmanager
def capped(megabytes):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (process_bytes("VmSize") + megabytes * MB, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def scattered(shape, kind, nse=1000, dtype=torch.float32):
    layout, ragged = kind
    indices = torch.stack([torch.randint(size, (nse,)) for size in shape])
    blocksize = 2 if layout in BLOCKED else None
    return from_triplets(torch.randn(nse).to(dtype), indices, shape, layout, blocksize, ragged)


def with_backward(function, s, *operands):
    """The call, and the gradients of everything that is not broadcast by its strides."""
    s, leaf = as_leaf(s)
    leaves = [x.requires_grad_() for x in operands if 0 not in x.stride()]

    def call():
        out = function(s, *operands)
        out = out.values if isinstance(out, tse.RaggedSparse) else out
        return torch.autograd.grad(out, [leaf, *leaves], out.detach(), allow_unused=True)

    return call


def huge_and_nearly_empty(kind):
    """Every operator, on 4 * 10^10 cells."""
    side, cap = 100_000, 40 if kind[1] else 50  # Each call on a torch tensor copies its offsets.
    s, x = scattered((4, side, side), kind), torch.randn(side, 1)
    square = side * 2, side * 2
    operators = {
        "reshape": lambda s: tse.reshape(s, square),
        "reshape to COO": lambda s: tse.reshape(s, (-1,), layout=COO),
        "permute": lambda s: tse.permute(s, (0, 2, 1)),
        "flatten": lambda s: tse.flatten(s, 0, 1),
        "unflatten": lambda s: tse.unflatten(s, 0, (2, 2)),
        "unsqueeze and squeeze": lambda s: tse.squeeze(tse.unsqueeze(s, 0)),
        "stack and index": lambda s: tse.stack([s])[0][1:3],
        "iterate": lambda s: tse.stack(tse.stack([s])[0]),
        "to COO": tse.to_sparse_coo,
    }
    operators |= {f"softmax {dim}": lambda s, dim=dim: tse.softmax(s, dim) for dim in range(3)}
    for to in COMPRESSED:
        options = to, 4 if to in BLOCKED else None
        operators[f"to ragged {to}"] = lambda s, options=options: convert(s, *options, ragged=True)
        operators[f"to {to}"] = lambda s, options=options: convert(s, *options)
    for name, function in operators.items():
        yield name, cap, with_backward(function, s)
    yield "s @ x", 40, with_backward(tse.matmul, s, x)
    yield "x @ s", 40, with_backward(lambda s, x: tse.matmul(x.mT, s), s, x)
    yield "masked_matmul", 40, with_backward(lambda s, x: tse.masked_matmul(x, x.mT, s), s, x)


def huge_arrays(kind):
    """The offsets take 6.4 MB. Padding, and a backward pass into a torch tensor, copy them."""
    side, cap = 200_000, 40 if kind[1] else 80
    s, other = (scattered((4, side, side), kind) for _ in range(2))
    x, index = torch.randn(side), torch.randint(side, (side // 10,))
    operators = {
        "+": lambda s: tse.add(s, other),
        "*": lambda s: tse.mul(s, other),
        "@": lambda s: tse.matmul(s, other),
        "tril": tse.tril,
        "diagonal": tse.diagonal,
        "block_diag": lambda s: tse.block_diag(s, other),
        "mask": lambda s: tse.to_ragged(s, CSR, mask=other),
    }
    for dim in range(3):
        operators[f"topk {dim}"] = lambda s, dim=dim: tse.topk(s, 2, dim)
        operators[f"pool {dim}"] = lambda s, dim=dim: tse.mean(s, dim, layout=COO)
        operators[f"cat {dim}"] = lambda s, dim=dim: tse.cat([s, other], dim)
        operators[f"index {dim}"] = lambda s, dim=dim: tse.index_select(s, dim, index[:2] % 4)
        for reduce in (tse.sum, tse.mean, tse.amax):
            operators[f"{reduce.__name__} {dim}"] = lambda s, f=reduce, dim=dim: f(s, dim)
    if kind[1]:
        operators |= {
            "* broadcast": lambda r: r * other[0],
            "slices": lambda r: r[1:, 3::2, 5:],
            "rows": lambda r: r[:, index],
            "columns": lambda r: r[..., index],
            "a mask of columns": lambda r: r[..., x > 0],
            "a row": lambda r: r[:, 7],
            "filter": lambda r: r.filter(r.coordinates()[0] > 0),
            "expand": lambda r: r[0].expand(4, side, side),
            "relu": torch.relu,
            "var": lambda r: r.var((0, 1)),
            "norm": lambda r: r.norm(),
            "max": lambda r: r[0].max(1).values,
            "log_softmax": lambda r: r.log_softmax(0),
            "where": lambda r: torch.where(x > 0, r, 0),
            "pad": lambda r: torch.nn.functional.pad(r, (2, 2)),
            "elements": lambda r: r[:, index, index],
            "einsum": lambda r: torch.einsum("bij,bik->jk", r, other),
            "kron": lambda r: torch.kron(r[0], torch.ones(2, 2)),
        }
    for name, function in operators.items():
        yield name, cap, with_backward(function, s)
    yield "* strided", cap, with_backward(tse.mul, s, x)
    for reduce in ("mean", "amax"):
        function = functools.partial(tse.matmul, reduce=reduce)
        yield f"{reduce} product", cap, with_backward(function, s, x)


def long_attention(kind):
    """The scores of 8 heads would take 140 MB, and q, k, v and their gradients take 1 MB each."""
    if kind == (BSR, True):
        mask, qkv = tse.window_mask(4096, 4096, 1024), [torch.randn(8, 4096, 8) for _ in range(3)]
        leaves = [each.requires_grad_() for each in qkv]
        yield (
            "attention",
            12,
            lambda: torch.autograd.grad(tse.attention(*leaves, mask).sum(), leaves),
        )


def oriented(kind):
    """The order of a matrix's sizes that gives it few offsets, where the first is the small one."""
    return -1 if kind[0] in COLUMN_MAJOR else 1


def broadcast_operands(kind):
    """Copied out for each of 500 matrices, the operand or its gradient would take 3.2 GB."""
    order = oriented(kind)
    s = scattered((500, *(4, 50_000)[::order]), kind, 20_000)
    one = scattered((4, 50_000)[::order], kind, 200)

    def product(s, x):
        return tse.matmul(s, x) if order == 1 else tse.matmul(x.mT, s)

    def sampled(s, small, large):
        x, y = (small, large)[::order]
        return tse.masked_matmul(x, y.mT, s)

    for dtype in (torch.float32, torch.bfloat16, torch.complex64):
        for how in ("by shape", "by strides", "transposed, by strides"):
            large = torch.randn(32, 50_000).mT if "transposed" in how else torch.randn(50_000, 32)
            large = large.to(dtype)
            large = large if how == "by shape" else large.expand(500, -1, -1)
            small = torch.randn(500, 4, 32).to(dtype)
            cap, name = 16 * dtype.itemsize, f"{dtype}, {how}"
            yield f"product, {name}", cap, with_backward(product, s.to(dtype), large)
            yield f"one matrix, {name}", cap, with_backward(product, one.to(dtype), large)
            yield f"masked, {name}", cap, with_backward(sampled, s.to(dtype), small, large)
            yield (
                f"both shared, {name}",
                cap,
                with_backward(sampled, s.to(dtype), small[0].clone(), large),
            )

    def under_autocast(large=torch.randn(50_000, 32).expand(500, -1, -1)):  # noqa: B008
        with torch.autocast("cpu", torch.bfloat16):
            product(s, large)

    yield "autocast", 32, under_autocast


def mostly_unread_operands(kind):
    """A widened or transposed copy of any of these operands would take 256 MB."""
    order = oriented(kind)
    for name, table in (
        ("bfloat16", torch.empty(10**6, 64, dtype=torch.bfloat16)),
        ("transposed", torch.empty(64, 10**6).mT),
        ("conjugated", torch.empty(10**6, 32, dtype=torch.complex64).conj()),
    ):
        s = scattered((100, 10**6)[::order], kind, 5000, table.dtype)
        s, leaf = as_leaf(s)
        x, y = (table[:100], table)[::order]

        def product(s=s, leaf=leaf, table=table):
            out = tse.matmul(s, table) if order == 1 else tse.matmul(table.mT, s)
            torch.autograd.grad(out, leaf, out.detach())

        yield f"product, {name}", 24, product
        yield f"masked, {name}", 24, lambda x=x, y=y, s=s: tse.masked_matmul(x, y.mT, s)

    keys = 2**17
    mask = scattered((2, keys)[::order], kind, 576)
    q = torch.randn(2, 4, 2, 64).bfloat16()
    cache = torch.empty(2, 1, keys, 64, dtype=torch.bfloat16)

    def attend(cache):
        if order == 1:
            return tse.matmul(tse.softmax(tse.masked_matmul(q, cache.mT, mask)), cache)
        return tse.matmul(cache.mT, tse.softmax(tse.masked_matmul(cache, q.mT, mask), -2))

    yield "grouped heads", 24, lambda: attend(cache)
    yield "expanded heads", 24, lambda: attend(cache.expand(-1, 4, -1, -1))


def against_the_layout(kind):
    order = oriented(kind)
    wide = scattered((100, 10**10)[::order], kind)
    yield "softmax", 8, with_backward(lambda s: tse.softmax(s, 0 if order == 1 else 1), wide)
    s, x = scattered((64, 10**7)[::order], kind), torch.randn(64)
    # The result takes 38 MB. COO is converted, at each call.
    yield "product", 48 if kind[0] != COO else 200, lambda: tse.matmul(*(x, s)[::order])


def strided_to_coo(kind):
    tall = torch.zeros(10**7, 1, 1, dtype=torch.bool)
    tall[::10_000] = True
    for name, x in (("tall", tall), ("transposed", tall.view(2, -1).mT)):
        yield name, 24, lambda x=x: tse.to_sparse_coo(x)


def two_sparse_operands(kind):
    """Broadcast in full or in the other's blocks, an operand would take over 200 MB."""
    side = 500_000
    if kind[0] not in BLOCKED:
        column, row = scattered((side, 1), kind, 100), scattered((1, side), kind, 100)
        yield "an outer product", 48, with_backward(lambda s: tse.mul(s, row), column)
    s = scattered((16_000, 16_000), kind, 30_000)
    blocks = tse.to_ragged(scattered(s.shape, (CSR, True), 10), BSR, 16)
    yield "blocks * elements", 24, with_backward(lambda s: tse.mul(blocks, s), s)
    yield "elements * blocks", 24, with_backward(lambda s: tse.mul(s, blocks), s)
    order = oriented(kind)
    wide = scattered((100, 2 * 10**7)[::order], kind)
    tall = wide.mT if kind[0] != COO else tse.transpose(wide, 0, 1)
    gram = with_backward(lambda s: tse.matmul(*(s, tall)[::order]), wide)
    yield "a @ a.mT", 24, gram


def large_strided_operands(kind):
    """A copy of the strided tensor would take 100 MB, or 900 MB."""
    if kind[1]:
        r, x = scattered((5000, 5000), kind, 10), torch.empty(5000, 5000)
        for assign in (operator.iadd, operator.isub, operator.imul):
            yield assign.__name__, 8, functools.partial(assign, x, r)
        r, row = scattered((30_000, 30_000), kind), torch.rand(30_000).expand(30_000, -1)
        for function in (torch.gt, torch.mul, torch.minimum, torch.pow):
            yield function.__name__, 8, functools.partial(function, r, row)


def built_in_pieces(kind):
    """The plan's blocks take 195 MB, and the mask 292 MB."""
    if kind == (BSR, True):
        indices, values = torch.randint(32_000, (2, 50_000)), torch.ones(50_000)
        options = {"layout": BSR, "blocksize": 32}
        yield "a plan", 220, lambda: tse.TripletPlan(indices, (32_000, 32_000), **options)(values)
        yield "a window", 380, lambda: tse.window_mask(2**20, 2**20, 256)


GROUPS = {
    group.__name__: group
    for group in (
        huge_and_nearly_empty,
        huge_arrays,
        long_attention,
        broadcast_operands,
        mostly_unread_operands,
        against_the_layout,
        strided_to_coo,
        two_sparse_operands,
        large_strided_operands,
        built_in_pieces,
    )
}


def over_their_caps(group, kinds):
    """Each call that needs more than its megabytes, beside its error."""
    failures, count = {}, 0
    for kind in kinds:
        for name, megabytes, call in group(kind):
            count += 1
            try:
                with capped(megabytes):
                    call()
            except (RuntimeError, MemoryError) as error:
                failures[f"{kind_name(kind)}: {name}"] = str(error)[:200]
    return {"calls": count, "failures": failures}


def growth_of_a_csr_leaf_used_twice(accumulates, has_hook=False, second=tse.matmul):
    """Resident megabytes that 300 steps add."""
    s = scattered((2000, 2000), (CSR, False), 20_000).requires_grad_()
    x = torch.randn(2000, 2)
    if has_hook:
        s.register_hook(lambda grad: None)
    for step in range(330):
        if step == 30:
            before = process_bytes("VmRSS")
        if not accumulates:
            s.grad = None
        (tse.matmul(s, x).sum() + second(s, x).sin().sum()).backward()
    assert s.grad.layout == CSR
    return (process_bytes("VmRSS") - before) / MB


def too_costly(kind):
    yield "a dense matrix", 8, lambda: tse.to_dense(scattered((4000, 4000), kind))


def main():
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_num_threads(1)  # Each new thread would take address space of its own.
    with_backward(tse.matmul, scattered((4, 4), (CSC, True), 4), torch.ones(4))()  # Loads the rest.
    report = {
        name: over_their_caps(group, KINDS[:1] if group is strided_to_coo else KINDS)
        for name, group in GROUPS.items()
    }
    report["planted"] = over_their_caps(too_costly, KINDS[:1])
    report["leaks"] = [
        growth_of_a_csr_leaf_used_twice(accumulates, **options)
        for accumulates in (False, True)
        for options in (
            {},
            {"has_hook": True},
            {"second": lambda s, x: torch.sparse.mm(s, x, "sum")},
        )
    ]
    print(json.dumps(report))


if __name__ == "__main__":
    main()
