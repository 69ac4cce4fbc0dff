"""The methods that a RaggedSparse shares with a tensor, and the functions of torch that take it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import torch_sparse_ext as tse

from .._core.arguments import integer, integers, is_sequence, run, wrapped_dim
from .._core.library import ops
from .attributes import Attributes
from .elementwise import Elementwise, Function, as_operator, serving
from .protocols import refuse

_NUMPYS_NAMES = {"axis": "dim", "keepdims": "keepdim"}  # torch takes them too.


def _function(name: str) -> Function:
    """This library's function of that name, whose arguments are torch's."""

    def ours(*arguments: Any, **options: Any) -> Any:
        return getattr(tse, name)(*arguments, **options)

    return serving(getattr(torch, name))(ours)


def _reduction(name: str) -> Function:
    def ours(r: Any, *arguments: Any, dtype: torch.dtype | None = None, **options: Any) -> Any:
        options = {_NUMPYS_NAMES.get(key, key): value for key, value in options.items()}
        if dtype is None:
            return getattr(tse, name)(r, *arguments, **options)
        return getattr(tse, name)(r.to(dtype), *arguments, **options).to(dtype)

    return serving(getattr(torch, name))(ours)


def _of_all(name: str) -> Function:
    def ours(r: Any, *arguments: Any, **options: Any) -> Any:
        if arguments or options:
            refuse(f"{name} with arguments", f"a{name}, or {name}imum")
        return getattr(tse, f"a{name}")(r)

    return serving(getattr(torch, name))(ours)


def _cast(dtype: torch.dtype) -> Callable[[Any], Any]:
    return lambda r: r.to(dtype)


def _product(name: str, *ranks: int) -> Function:
    def ours(a: Any, b: Any) -> Any:
        if (a.dim(), b.dim()) != ranks or (ranks[0] == 3 and a.shape[0] != b.shape[0]):
            raise RuntimeError(
                f"sparse_ext::{name}: expected operands with {ranks[0]} and {ranks[1]} dimensions "
                f"and no broadcasting, got shapes {list(a.shape)} and {list(b.shape)}"
            )
        return tse.matmul(a, b)

    return serving(getattr(torch, name), getattr(Tensor, name))(ours)


def _one_or_several(name: str, argument: str, values: Sequence[Any]) -> list[int]:
    return integers(name, argument, values[0] if len(values) == 1 else values)


@serving(torch.stack)
def _stack(tensors: Sequence[Any], dim: int = 0) -> Any:
    return tse.stack(tensors) if dim == 0 else tse.stack(tensors).movedim(0, dim)


serving(torch.cat, torch.concat, torch.concatenate)(lambda tensors, dim=0: tse.cat(tensors, dim))
serving(torch.vstack)(lambda tensors: tse.cat(tensors, 0))
serving(torch.hstack)(lambda tensors: tse.cat(tensors, 1))
serving(torch.reshape)(lambda r, shape: r.reshape(shape))
serving(torch.clone)(lambda r: r.clone())
serving(torch.detach)(lambda r: r.detach())
_function("block_diag")
serving(torch.numel)(Attributes.numel)
serving(torch.is_floating_point)(Attributes.is_floating_point)
serving(torch.is_complex)(Attributes.is_complex)


@serving(torch.diagonal)
def _torchs_diagonal(r: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """torch's default dimensions are the first two, and the diagonal becomes the last."""
    row = r.ndim - r.dense_dim - 2
    dims = [wrapped_dim("diagonal", dim, r.ndim) for dim in (dim1, dim2)]
    if dims[0] == dims[1]:
        raise RuntimeError(f"sparse_ext::diagonal: expected two dimensions, got {dim1} twice")
    if dims == [row, row + 1]:
        return tse.diagonal(r, offset).movedim(row, -1)
    others = [dim for dim in range(r.ndim) if dim not in dims]
    moved = tse.to_ragged(r, r.layout, dense_dim=0).permute(*others, *dims)
    return tse.diagonal(moved, offset)


@serving(torch.diag)
def _diag(r: Any, diagonal: int = 0) -> Tensor:
    if r.ndim != 2:
        refuse("diag of more than one matrix", "diagonal")
    return tse.diagonal(r, diagonal)


@serving(functional.linear)
def linear(input: Any, weight: Any, bias: Tensor | None = None) -> Any:
    """`weight` may be a SparseWeight, whose indices then stay packed."""
    if (
        isinstance(weight, Attributes)
        and isinstance(input, Tensor)
        and input.layout == torch.strided
    ):
        return run("linear", ops._ragged.linear, *weight._arguments(), input, bias)  # type: ignore[attr-defined]
    out = tse.matmul(input, weight.mT if weight.dim() > 1 else weight)
    return out if bias is None else out + bias


class Methods(Elementwise, Attributes):
    sum = _reduction("sum")
    mean = _reduction("mean")
    amax = _reduction("amax")
    amin = _reduction("amin")
    max = _of_all("max")
    min = _of_all("min")

    flatten = _function("flatten")
    index_select = _function("index_select")
    squeeze = _function("squeeze")
    transpose = _function("transpose")
    tril = _function("tril")
    triu = _function("triu")
    unflatten = _function("unflatten")
    unsqueeze = _function("unsqueeze")

    matmul = as_operator(_function("matmul"), "matmul", Tensor.matmul)
    mm = _product("mm", 2, 2)
    mv = _product("mv", 2, 1)
    bmm = _product("bmm", 3, 3)

    def cpu(self: Any) -> Any:
        return self.to("cpu")

    def cuda(self: Any, device: Any = None, non_blocking: bool = False) -> Any:
        return self.to("cuda" if device is None else device, non_blocking=non_blocking)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        self.values.requires_grad_(requires_grad)
        return self

    @property
    def grad(self: Any) -> Any:
        """`values.grad` on the same pattern, or None."""
        return None if self.values.grad is None else self._with(self.values.grad)

    @property
    def real(self: Any) -> Any:
        return self._with(self.values.real)

    @property
    def imag(self: Any) -> Any:
        return self._with(self.values.imag)

    @property
    def T(self: Any) -> Any:
        return self.mT if self.ndim == 2 else self.permute(list(reversed(range(self.ndim))))

    @property
    def mH(self: Any) -> Any:
        return self.mT.conj()

    @serving(torch.t)
    def t(self: Any) -> Any:
        if self.ndim != 2:
            refuse("t() of more than one matrix", "mT")
        return self.mT

    @serving(torch.permute)
    def permute(self: Any, *order: Any, dims: Any = None) -> Any:
        return tse.permute(self, _one_or_several("permute", "dims", order) if order else dims)

    @serving(torch.movedim)
    def movedim(self: Any, source: int, destination: int) -> Any:
        dims = list(range(self.ndim))
        moved = dims.pop(wrapped_dim("movedim", source, self.ndim))
        dims.insert(wrapped_dim("movedim", destination, self.ndim), moved)
        return tse.permute(self, dims)

    @serving(torch.broadcast_to)
    def expand(self: Any, *sizes: Any) -> Any:
        """Like `Tensor.expand`, but entries that repeat are copied."""
        shape = sizes[0] if len(sizes) == 1 and is_sequence(sizes[0]) else sizes
        return self._call("expand", ops._ragged.expand, integers("expand", "sizes", shape))

    @serving(torch.unbind)
    def unbind(self: Any, dim: int = 0) -> tuple[Any, ...]:
        return tse._indexing.unbound(self, wrapped_dim("unbind", dim, self.ndim))

    @serving(torch.select)
    def select(self: Any, dim: int, index: int) -> Any:
        before = [slice(None)] * wrapped_dim("select", dim, self.ndim)
        return self[(*before, integer("select", "index", index))]

    def diagonal(self: Any, offset: int = 0, dim1: Any = None, dim2: Any = None) -> Tensor:
        """Each matrix's diagonal, or with dimensions what `torch.diagonal` gives."""
        if dim1 is None and dim2 is None:
            return tse.diagonal(self, offset)
        return _torchs_diagonal(self, offset, dim1 or 0, 1 if dim2 is None else dim2)

    @serving(torch.softmax, functional.softmax)
    def softmax(self: Any, dim: int = -1, dtype: Any = None, _stacklevel: int = 0) -> Any:
        """Over the stored entries."""
        return tse.softmax(self if dtype is None else self.to(dtype), dim)

    def filter(self: Any, keep: Any) -> Any:
        """Only the entries where `keep`, a bool for each, is true. It may be like `r > 0.5`."""
        if isinstance(keep, Methods):
            if keep.plain_indices is not self.plain_indices:  # type: ignore[attr-defined]
                refuse("a filter with another pattern", "`r * mask`")
            keep = keep.values
        return self._call("filter", ops._ragged.filter, keep)

    def coordinates(self: Any) -> Tensor:
        """(batch dimensions + 2, total_nse) int64, in the order of `values`. It counts blocks."""
        dims = list(range(self.ndim - self.dense_dim))
        return self._call("coordinates", ops._ragged.coordinates, dims)

    # Last, since they hide Python's own types.
    bfloat16 = _cast(torch.bfloat16)
    bool = _cast(torch.bool)
    double = _cast(torch.float64)
    float = _cast(torch.float32)
    half = _cast(torch.float16)
    int = _cast(torch.int32)
    long = _cast(torch.int64)
