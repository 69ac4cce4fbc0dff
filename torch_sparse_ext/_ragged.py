"""RaggedSparse: a batch of compressed matrices with no padding."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from . import _matmul_operator, _stored
from ._formats import BLOCKED, LAYOUTS, TRANSPOSED, Blocksize, Format
from ._library import ops

Arrays = Sequence[Tensor]  # compressed_indices, plain_indices, values


def _bad_subscript(expected: str, found: object) -> IndexError:
    return IndexError(f"sparse_ext::RaggedSparse[]: expected {expected}, got {found}")


class RaggedSparse:
    """A batch of CSR, CSC, BSR or BSC matrices, each with its own number of entries.

    The batch is one compressed matrix whose compressed axis runs through all its matrices:

    - `compressed_indices`: (matrices * lines + 1,) offsets into the next two
    - `plain_indices`: (total_nse,), sorted and unique within each line
    - `values`: (total_nse, *blocksize, *dense_shape), which carries the gradient

    The constructor checks its arguments and copies nothing.
    """

    __module__ = "torch_sparse_ext"  # Saved files name the class.

    compressed_indices: Tensor
    plain_indices: Tensor
    values: Tensor
    shape: torch.Size
    layout: torch.layout

    def __init__(
        self,
        compressed_indices: Tensor,
        plain_indices: Tensor,
        values: Tensor,
        shape: Sequence[int],
        layout: torch.layout,
    ) -> None:
        ops._ragged_check(compressed_indices, plain_indices, values, shape, layout, True)
        self._assign((compressed_indices, plain_indices, values), shape, layout)

    def _assign(self, arrays: Arrays, shape: Sequence[int], layout: torch.layout) -> None:
        self.compressed_indices, self.plain_indices, self.values = arrays
        self.shape = torch.Size(shape)
        self.layout = layout

    @staticmethod
    def _of(arrays: Arrays, shape: Sequence[int], layout: torch.layout) -> "RaggedSparse":
        """Skips the checks. Operators check whatever they read."""
        ragged = object.__new__(RaggedSparse)
        ragged._assign(arrays, shape, layout)
        return ragged

    @staticmethod
    def from_triplets(
        values: Tensor,
        indices: Tensor | Sequence[Tensor],
        size: Sequence[int],
        *,
        layout: torch.layout = torch.sparse_csr,
        blocksize: Blocksize | None = None,
    ) -> "RaggedSparse":
        """Like `torch_sparse_ext.from_triplets`: any order, and repeats add up."""
        index_list = [indices] if isinstance(indices, Tensor) else indices
        arrays = ops._ragged_from_triplets(values, index_list, size, layout, blocksize)
        return RaggedSparse._of(arrays, size, layout)

    def _arguments(self) -> tuple[Tensor, Tensor, Tensor, torch.Size, torch.layout]:
        return self.compressed_indices, self.plain_indices, self.values, self.shape, self.layout

    def _with(self, values: Tensor) -> "RaggedSparse":
        arrays = self.compressed_indices, self.plain_indices, values
        return RaggedSparse._of(arrays, self.shape, self.layout)

    def _map(self, function: Callable[[Tensor], Tensor]) -> "RaggedSparse":
        arrays = [function(array) for array in self._arguments()[:3]]
        return RaggedSparse._of(arrays, self.shape, self.layout)

    def _format(self) -> Format:
        return Format(
            self.layout, True, self.blocksize or (1, 1), self.dense_dim, tuple(self.shape)
        )

    @property
    def blocksize(self) -> tuple[int, int] | None:
        """None for CSR and CSC."""
        return (self.values.shape[1], self.values.shape[2]) if self.layout in BLOCKED else None

    @property
    def dense_dim(self) -> int:
        return self.values.dim() - (3 if self.layout in BLOCKED else 1)

    @property
    def nse(self) -> Tensor:
        """Each matrix's number of entries: int64, with the batch's shape."""
        format = self._format()
        if format.lines == 0:
            return self.compressed_indices.new_zeros(format.batch_shape, dtype=torch.int64)
        return self.compressed_indices[:: format.lines].diff().long().view(format.batch_shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def requires_grad(self) -> bool:
        return self.values.requires_grad

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes in the three arrays."""
        return sum(array.nbytes for array in self._arguments()[:3])

    @property
    def mT(self) -> "RaggedSparse":
        """Each matrix transposed, with no copy: CSR becomes CSC. Dense dimensions stay last."""
        row = self.ndim - self.dense_dim - 2
        shape = (*self.shape[:row], self.shape[row + 1], self.shape[row], *self.shape[row + 2 :])
        values = self.values.transpose(1, 2) if self.layout in BLOCKED else self.values
        arrays = self.compressed_indices, self.plain_indices, values
        return RaggedSparse._of(arrays, shape, TRANSPOSED[self.layout])

    def dim(self) -> int:
        return self.ndim

    def to_dense(self) -> Tensor:
        return ops._ragged_to_dense(*self._arguments())

    def to_padded(self, nse: int | None = None) -> Tensor:
        """A torch tensor whose matrices are filled up with explicit zeros, to `nse` or the largest.

        Later operators cannot tell these zeros from stored ones.
        """
        return self._to_torch("to_padded", self.shape, self.layout, nse=nse)

    def _to_torch(
        self,
        name: str,
        shape: Sequence[int],
        layout: torch.layout,
        blocksize: Blocksize | None = None,
        dense_dim: int | None = None,
        nse: int | None = None,
        index_dtype: torch.dtype | None = None,
    ) -> Tensor:
        return ops._ragged_to_torch(
            *self._arguments(), name, shape, layout, blocksize, dense_dim, nse, index_dtype
        )

    def with_values(self, values: Tensor) -> "RaggedSparse":
        """The same pattern with other values, of any dtype and dense shape."""
        leading = 3 if self.layout in BLOCKED else 1
        if shape_of("with_values", "values", values)[:leading] != self.values.shape[:leading]:
            raise RuntimeError(
                "sparse_ext::with_values: expected values whose shape starts with "
                f"{list(self.values.shape[:leading])}, got {list(values.shape)}"
            )
        shape = (*self.shape[: self.ndim - self.dense_dim], *values.shape[leading:])
        arrays = self.compressed_indices, self.plain_indices, values
        ops._ragged_check(*arrays, shape, self.layout, False)
        return RaggedSparse._of(arrays, shape, self.layout)

    def to(self, *args: Any, **kwargs: Any) -> "RaggedSparse":
        """Like `Tensor.to`. A dtype applies to the values alone."""
        values = self.values.to(*args, **kwargs)
        options = {key: kwargs[key] for key in ("non_blocking", "copy") if key in kwargs}
        return self._with(values)._map(
            lambda array: array if array is values else array.to(values.device, **options)
        )

    def detach(self) -> "RaggedSparse":
        return self._with(self.values.detach())

    def clone(self) -> "RaggedSparse":
        return self._map(torch.clone)

    def pin_memory(self) -> "RaggedSparse":
        return self._map(Tensor.pin_memory)

    def reshape(
        self,
        *shape: Any,
        layout: torch.layout | None = None,
        blocksize: Blocksize | None = None,
        dense_dim: int | None = None,
    ) -> Any:
        """Like `torch_sparse_ext.reshape`. The shape is a sequence, or its sizes one by one."""
        sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
        layout = self.layout if layout is None else layout
        if layout == torch.sparse_coo:
            return self._to_torch("reshape", sizes, layout, blocksize, dense_dim)
        arrays = ops._ragged_reshape(*self._arguments(), sizes, layout, blocksize, dense_dim)
        if -1 in sizes:
            rest = math.prod(self.shape) // -math.prod(sizes)
            sizes = [rest if size == -1 else size for size in sizes]
        return RaggedSparse._of(arrays, sizes, layout)

    def _multiply(self, dense: Tensor, is_left: bool) -> Tensor:
        if isinstance(dense, RaggedSparse):
            raise RuntimeError(
                "sparse_ext::matmul: expected one sparse and one strided operand, "
                "got two sparse ones"
            )
        return ops._ragged_matmul(*self._arguments(), dense, is_left)

    def __matmul__(self, dense: Tensor) -> Tensor:
        return self._multiply(dense, True)

    def __rmatmul__(self, dense: Tensor) -> Tensor:
        return self._multiply(dense, False)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """Serves `dense @ ragged` and `torch.matmul`, which is how torch.compile sees them."""
        operands = _matmul_operator.operands(function, args)
        if operands is None or kwargs:
            name = getattr(function, "__name__", function)
            raise TypeError(
                f"sparse_ext::RaggedSparse: {name} expected a tensor here, got a RaggedSparse "
                "(pass its values, to_padded() or to_dense())"
            )
        a, b = operands
        return a._multiply(b, True) if isinstance(a, RaggedSparse) else b._multiply(a, False)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice) -> "RaggedSparse":
        """Part of the first batch dimension. It shares the values, and on a GPU the host waits."""
        format = self._format()
        if not format.batch_shape:
            raise _bad_subscript("a tensor with a batch", f"shape {list(self.shape)}")
        size = self.shape[0]
        if isinstance(index, slice):
            start, stop, step = index.indices(size)
            if step != 1:
                raise _bad_subscript("a slice with step 1", step)
            stop = max(start, stop)
            shape = (stop - start, *self.shape[1:])
        else:
            if not hasattr(index, "__index__"):
                raise _bad_subscript("an int or a slice", type(index).__name__)
            start = operator.index(index)
            if not -size <= start < size:
                raise _bad_subscript(f"an index in the range [{-size}, {size - 1}]", start)
            start %= size
            stop, shape = start + 1, tuple(self.shape[1:])
        lines = math.prod(format.batch_shape[1:]) * format.lines
        first, last = ops._read_offsets(
            self.compressed_indices, start * lines, stop * lines
        ).tolist()
        torch._check(first >= 0)
        torch._check(first <= last)
        torch._check(last <= self.values.shape[0])
        arrays = (
            self.compressed_indices[start * lines : stop * lines + 1] - first,
            self.plain_indices.narrow(0, first, last - first),
            self.values.narrow(0, first, last - first),
        )
        return RaggedSparse._of(arrays, shape, self.layout)

    def __repr__(self) -> str:
        fields = [f"shape={tuple(self.shape)}", f"layout={self.layout}"]
        if self.blocksize:
            fields.append(f"blocksize={self.blocksize}")
        if self.dense_dim:
            fields.append(f"dense_dim={self.dense_dim}")
        nse = self.nse
        if type(nse) is Tensor and not nse.is_meta and nse.numel() <= 32:
            fields.append(f"nse={nse.tolist()}")
        else:
            fields.append(f"total_nse={self.values.shape[0]}")
        fields.append(f"dtype={self.dtype}")
        if self.device.type != "cpu":
            fields.append(f"device='{self.device}'")
        if self.requires_grad:
            fields.append("requires_grad=True")
        return f"RaggedSparse({', '.join(fields)})"

    def __getstate__(self) -> dict[str, Any]:
        header = _stored.header(self.shape, self.layout)
        return dict(zip(_stored.KEYS, (header, *self._arguments()[:3]), strict=True))

    def __setstate__(self, state: dict[str, Any]) -> None:
        RaggedSparse.__init__(self, *_stored.arguments(state))


Sparse = Tensor | RaggedSparse


def shape_of(name: str, argument: str, tensor: Sparse) -> torch.Size:
    if not isinstance(tensor, (Tensor, RaggedSparse)):
        raise TypeError(
            f"sparse_ext::{name}: expected {argument} to be a tensor, got {type(tensor).__name__}"
        )
    return tensor.shape


def _context(ragged: RaggedSparse) -> list[int]:
    return [LAYOUTS.index(ragged.layout), *ragged.shape]


pytree.register_pytree_node(
    RaggedSparse,
    lambda ragged: (list(ragged._arguments()[:3]), _context(ragged)),
    lambda arrays, context: RaggedSparse._of(list(arrays), context[1:], LAYOUTS[context[0]]),
    serialized_type_name="torch_sparse_ext.RaggedSparse",
    flatten_with_keys_fn=lambda ragged: (
        [(pytree.GetAttrKey(name), getattr(ragged, name)) for name in _stored.ARRAYS],
        _context(ragged),
    ),
)
torch.serialization.add_safe_globals([RaggedSparse])
