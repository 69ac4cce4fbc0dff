"""Random sparse tensors, and ways to damage them."""

import torch

import oracle
import strategies
from oracle import BLOCKED, COO
from strategies import Case
from torch_sparse_ext import RaggedSparse

# Nothing in between: an allocation is either small or sure to fail.
HUGE = [2**46, 2**46 + 1, 2**61, 2**62, 2**63 - 1, -(2**46), -(2**63)]
INDICES = [*range(-2, 9), 100, 2**31 - 1, -(2**31), 2**31, 2**32, 2**32 + 1, *HUGE]
DTYPES = [torch.int64, torch.int32, torch.int16, torch.float32, torch.float64, torch.bool]


def size(rng):
    return (
        rng.choice([0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 17])
        if rng.random() < 0.4
        else rng.randint(1, 4)
    )


def random_case(rng):
    layout, ragged = rng.choice(strategies.KINDS)
    shape = [
        size(rng) for _ in range(rng.choice([0, 1, 2, 2, 3] if layout == COO else [2, 2, 3, 3, 4]))
    ]
    blocksize = (rng.randint(1, 3), rng.randint(1, 3)) if layout in BLOCKED else None
    if blocksize:
        shape[-2:] = shape[-2] * blocksize[0], shape[-1] * blocksize[1]
    return Case(
        layout,
        tuple(shape),
        tuple(size(rng) for _ in range(rng.choice([0, 0, 0, 1, 2]))),
        blocksize,
        ragged,
        coalesced=layout != COO or rng.random() < 0.5,
        dtype=rng.choice(
            [torch.float64, torch.float32, torch.float32, torch.int32, torch.complex128]
        ),
        index_dtype=rng.choice(DTYPES[:2]),
        striding=rng.choice(strategies.STRIDINGS),
        density=rng.choice([0, 0.2, 0.5, 0.5, 1]),
        seed=rng.randrange(2**31),
    )


def damaged_int(rng, value):
    return rng.choice(
        [0, 1, -1, 2, value % 1000 + 1, value % 1000 - 1, value % 1000 * 2, rng.choice(HUGE)]
    )


def damaged_list(rng, items):
    items = list(items)
    place = rng.randrange(len(items) + 1)
    if place == len(items):
        return [*items, *items[-1:]] if rng.random() < 0.5 else items[:-1]
    items[place] = damaged(rng, items[place])
    return items


def damaged_tensor(rng, tensor):
    tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
    if (
        tensor.dtype in DTYPES[:2]
        and tensor.numel() > 0
        and not tensor.is_meta
        and rng.random() < 0.75
    ):
        flat = tensor.view(-1)
        a, b = rng.randrange(len(flat)), rng.randrange(len(flat))
        value = rng.choice([rng.choice(INDICES), flat[a] + rng.choice([1, -1]), flat[b].clone()])
        if rng.random() < 0.2:
            flat[b] = flat[a].clone()
        flat[a] = torch.as_tensor(value).to(tensor.dtype)
        return tensor
    if tensor.dtype == torch.uint8 and tensor.numel() > 0 and rng.random() < 0.75:
        for _ in range(rng.choice([1, 2])):
            tensor.view(-1)[rng.randrange(tensor.numel())] ^= 1 << rng.randrange(8)
        return tensor
    dim = rng.randrange(tensor.dim()) if tensor.dim() else None
    changes = [
        lambda: tensor.to(rng.choice(DTYPES)),
        lambda: tensor.to("meta"),
        lambda: tensor[None],
        tensor.flatten,
    ]
    if dim is not None:
        changes += [
            lambda: tensor.narrow(dim, 0, max(tensor.shape[dim] - 1, 0)),
            lambda: tensor.narrow(dim, 0, 0),
            lambda: torch.cat([tensor, tensor], dim),
            lambda: tensor.transpose(dim, 0),
            lambda: tensor.new_zeros(()),
        ]
    return rng.choice(changes)()


def damaged(rng, argument):
    if isinstance(argument, torch.Tensor):
        return damaged_tensor(rng, argument)
    if isinstance(argument, list | tuple):
        return damaged_list(rng, argument)
    if isinstance(argument, bool):
        return not argument
    if isinstance(argument, torch.dtype):
        return rng.choice(DTYPES)
    return damaged_int(rng, argument) if isinstance(argument, int) else argument


def maybe_damaged(rng, argument):
    return damaged(rng, argument) if rng.random() < 0.1 else argument


def damaged_sparse(rng, s):
    """Built with no checks, as torch does by default. None if even that refuses it."""
    parts = [*oracle.arrays_of(s), tuple(s.shape)]
    place = rng.choice([*range(len(parts)), 0, 0, len(parts) - 3, len(parts) - 3])
    parts[place] = damaged(rng, parts[place])
    try:
        if isinstance(s, RaggedSparse):
            return RaggedSparse._of(parts[:3], parts[3], s.layout)
        if s.layout == COO:
            return torch.sparse_coo_tensor(
                *parts, is_coalesced=s.is_coalesced(), check_invariants=False
            )
        return torch.sparse_compressed_tensor(*parts, layout=s.layout, check_invariants=False)
    except (RuntimeError, ValueError, IndexError):
        return None
