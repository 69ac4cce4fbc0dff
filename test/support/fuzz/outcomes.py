"""What any call owes its caller, whatever it was given."""

import re

import torch
from torch.utils import _pytree as pytree

import devices
import oracle

REFUSALS = (RuntimeError, IndexError, TypeError)
CLEAR = re.compile(
    r"can't allocate memory|Storage size calculation overflowed"
    r"|no tensor arguments|sparse_ext::\w+\(\) Expected a value of type"
    r"|cannot load '|SparseLinear: expected|to have data, got a meta"
)


def strided_parts(arguments):
    tensors = [
        leaf for leaf in pytree.tree_leaves(arguments) if torch.is_tensor(leaf) and not leaf.is_meta
    ]
    with torch.no_grad():
        return [
            part
            for t in tensors
            for part in ([t] if t.layout == torch.strided else oracle.arrays_of(t))
        ]


def bits_of(tensor):
    """So that a NaN equals itself."""
    return tensor.new_empty(tensor.numel()).copy_(tensor.detach().flatten()).view(torch.uint8)


def attempt(device, function, *arguments):
    """(True, the result), or (False, None) after a clear error. The arguments must not change."""
    parts = strided_parts(arguments)
    before = [part.detach().clone() for part in parts]
    try:
        with devices.using(device):
            outcome = True, function(*arguments)
    except REFUSALS as error:
        if not (CLEAR.search(str(error)) or re.search(devices.error_start(device), str(error))):
            raise
        outcome = False, None
    for part, copy in zip(parts, before, strict=True):
        assert torch.equal(bits_of(part), bits_of(copy)), "an input changed"
    return outcome


def mostly_refused(outcomes):
    """The names whose calls were so seldom answered that their results went nearly unchecked.

    `outcomes` counts (name, whether it was answered). Much input is sound, or harmlessly damaged.
    """
    totals = {name: outcomes[name, True] + outcomes[name, False] for name, _ in outcomes}
    return sorted(
        name for name, total in totals.items() if total >= 100 and outcomes[name, True] < total / 20
    )
