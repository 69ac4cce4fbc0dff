"""One way to call the functions that differ by layout or by type."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import oracle
import torch_sparse_ext as tse
from oracle import BLOCKED, COO


def convert(x, layout, blocksize=None, ragged=False, **options):
    if ragged:
        return tse.to_ragged(x, layout, blocksize, **options)
    function = getattr(tse, str(layout).replace("torch.", "to_"))
    return function(x, *([blocksize] if layout in BLOCKED else []), **options)


def convert_like(x, case, **options):
    return convert(
        x, case.layout, case.blocksize, case.ragged, dense_dim=len(case.dense_shape), **options
    )


def from_triplets(values, indices, size, layout, blocksize=None, ragged=False):
    function = tse.RaggedSparse.from_triplets if ragged else tse.from_triplets
    return function(values, indices, size, layout=layout, blocksize=blocksize)


def as_leaf(s):
    """`s` with a gradient to come, and the tensor whose `.grad` will hold it."""
    if isinstance(s, tse.RaggedSparse):
        values = s.values.detach().requires_grad_()
        return s.with_values(values), values
    leaf = s.detach().requires_grad_()
    return leaf, leaf


def as_dense(x):
    """What is not sparse stays as it is."""
    return tse.to_dense(x) if getattr(x, "layout", torch.strided) != torch.strided else x


def gradient_as_dense(s, grad):
    if isinstance(s, tse.RaggedSparse):
        return oracle.dense_of(s.with_values(grad))
    assert grad.layout in (COO, s.layout)
    oracle.assert_valid(grad)
    return oracle.dense_of(grad)


def component_names(key):
    names = [
        name for name in torch._C._dispatch_get_all_op_names() if name.startswith("sparse_ext::")
    ]
    return {name for name in names if torch._C._dispatch_has_kernel_for_dispatch_key(name, key)}


class ComponentCalls(TorchDispatchMode):
    """Records each call of a component operator, with its arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "sparse_ext":
            self.calls.append((operator, arguments))
        return operator(*arguments, **options or {})
