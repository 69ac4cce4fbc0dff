"""RaggedSparse: a batch of compressed matrices with no padding."""

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

import torch_sparse_ext as tse

from .. import _internals as _private
from .._core import stored as _stored
from .._core.arguments import block_sides, index_tensors, integers, is_sequence, run
from .._core.batches import Arrays
from .._core.formats import BLOCKED, LAYOUTS, TRANSPOSED, Blocksize, Format
from .._core.library import ops
from . import display as _display
from .elementwise import TORCH_FUNCTIONS
from .methods import Methods
from .protocols import is_sparse, refuse

_MATMUL = ops._ragged.matmul
_OPERANDS = ("input", "other", "exponent", "mat2")  # As torch names them.


class RaggedSparse(Methods):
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
    # If it holds a module's Parameter: all that do, by id, and whether this is the transpose.
    _followers: "MutableMapping[int, RaggedSparse] | None" = None
    _is_transposed = False

    def __init__(
        self,
        compressed_indices: Tensor,
        plain_indices: Tensor,
        values: Tensor,
        shape: Sequence[int],
        layout: torch.layout,
    ) -> None:
        arrays = compressed_indices, plain_indices, values
        run("RaggedSparse", ops._ragged.check, *arrays, shape, layout, True)
        self._assign(arrays, integers("RaggedSparse", "shape", shape), layout)

    def _assign(self, arrays: Arrays, shape: Sequence[int], layout: torch.layout) -> None:
        self.compressed_indices, self.plain_indices, self.values = arrays
        self.shape = shape if isinstance(shape, torch.Size) else torch.Size(shape)
        self.layout = layout

    @staticmethod
    def _of(arrays: Arrays, shape: Sequence[int], layout: torch.layout) -> "RaggedSparse":
        """Skips the checks. Operators check whatever they read."""
        ragged = object.__new__(RaggedSparse)
        ragged._assign(arrays, shape, layout)
        return ragged

    @staticmethod
    def _from_operator(result: Any, layout: torch.layout, input: Any = None) -> "RaggedSparse":
        """`result` is the three arrays, and a tensor with the shape if that is not the input's."""
        ragged = object.__new__(RaggedSparse)
        ragged.compressed_indices, ragged.plain_indices, ragged.values, shaped = result
        ragged.shape, ragged.layout = (input if shaped is None else shaped).shape, layout
        return ragged

    @staticmethod
    def from_triplets(
        values: Tensor,
        indices: Any,
        size: Sequence[int],
        *,
        layout: torch.layout = torch.sparse_csr,
        blocksize: Blocksize | None = None,
    ) -> "RaggedSparse":
        """Like `torch_sparse_ext.from_triplets`: any order, and repeats add up."""
        name = "RaggedSparse.from_triplets"
        arguments = (
            values,
            index_tensors(name, indices, values),
            size,
            layout,
            block_sides(blocksize),
        )
        return RaggedSparse._from_operator(run(name, ops._ragged.from_triplets, *arguments), layout)

    def _arguments(self) -> tuple[Tensor, Tensor, Tensor, tuple[int, ...], Any]:
        # An operator searches anything but Python's own types for __torch_function__, slowly.
        shape = tuple(self.shape)
        layout = (
            self.layout if torch.compiler.is_compiling() else _private.layout_number(self.layout)
        )
        return self.compressed_indices, self.plain_indices, self.values, shape, layout

    def _follow(self, followers: "MutableMapping[int, RaggedSparse]", is_transposed: bool) -> None:
        self._followers, self._is_transposed = followers, is_transposed
        followers[id(self)] = self

    def _call(
        self, name: str, operator: Any, *arguments: Any, layout: torch.layout | None = None
    ) -> Any:
        """An overload of `_ragged`, for the public function `name`. `layout` is its result's."""
        result = run(name, operator, *self._arguments(), *arguments)
        if isinstance(result, Tensor):
            return result
        if len(result) == 1:
            return result[0]
        return RaggedSparse._from_operator(result, self.layout if layout is None else layout, self)

    def _with(self, values: Tensor) -> "RaggedSparse":
        arrays = self.compressed_indices, self.plain_indices, values
        return RaggedSparse._of(arrays, self.shape, self.layout)

    def _with_indices(self, function: Callable[[Tensor], Tensor], values: Tensor) -> "RaggedSparse":
        """`function` copies the indices, or leaves them."""
        compressed, plain = function(self.compressed_indices), function(self.plain_indices)
        if not torch.compiler.is_compiling() and plain is not self.plain_indices:
            ops._own_pattern.default(compressed, plain)
        return RaggedSparse._of((compressed, plain, values), self.shape, self.layout)

    def _transposed(self) -> "RaggedSparse":
        row = self.ndim - self.dense_dim - 2
        shape = (*self.shape[:row], self.shape[row + 1], self.shape[row], *self.shape[row + 2 :])
        values = self.values.transpose(1, 2) if self.layout in BLOCKED else self.values
        arrays = self.compressed_indices, self.plain_indices, values
        return RaggedSparse._of(arrays, shape, TRANSPOSED[self.layout])

    def _format(self) -> Format:
        return Format.of_ragged(self.values, self.shape, self.layout)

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
    def nbytes(self) -> int:
        """The bytes in the three arrays."""
        return sum(array.numel() * array.element_size() for array in self._arguments()[:3])

    @property
    def mT(self) -> "RaggedSparse":
        """Each matrix transposed, with no copy: CSR becomes CSC. Dense dimensions stay last."""
        transposed = self._transposed()
        if not torch.compiler.is_compiling() and self._followers is not None:
            transposed._follow(self._followers, not self._is_transposed)
        return transposed

    def to_dense(self) -> Tensor:
        return self._call("to_dense", ops._ragged.to_dense)

    def to_padded(self, nse: int | None = None) -> Tensor:
        """A torch tensor whose matrices are filled up with explicit zeros, to `nse` or the largest.

        Later operators cannot tell these zeros from stored ones.
        """
        return self._call("to_padded", ops._ragged.to_torch, self.layout, None, None, nse, None)

    def with_values(self, values: Tensor) -> "RaggedSparse":
        """The same pattern with other values, of any dtype and dense shape."""
        leading = 3 if self.layout in BLOCKED else 1
        if not isinstance(values, Tensor):
            raise TypeError(
                "sparse_ext::with_values: expected values to be a tensor, "
                f"got {type(values).__name__}"
            )
        if values.shape[:leading] != self.values.shape[:leading]:
            raise RuntimeError(
                "sparse_ext::with_values: expected values whose shape starts with "
                f"{list(self.values.shape[:leading])}, got {list(values.shape)}"
            )
        shape = (*self.shape[: self.ndim - self.dense_dim], *values.shape[leading:])
        arrays = self.compressed_indices, self.plain_indices, values
        run("with_values", ops._ragged.check, *arrays, shape, self.layout, False)
        return RaggedSparse._of(arrays, shape, self.layout)

    def to(self, *args: Any, **kwargs: Any) -> "RaggedSparse":
        """Like `Tensor.to`. A dtype applies to the values alone."""
        values = self.values.to(*args, **kwargs)
        options = {key: kwargs[key] for key in ("non_blocking", "copy") if key in kwargs}
        if values is self.values:
            return self
        return self._with_indices(lambda index: index.to(values.device, **options), values)

    def detach(self) -> "RaggedSparse":
        return self._with(self.values.detach())

    def clone(self) -> "RaggedSparse":
        return self._with_indices(torch.clone, self.values.clone())

    def copy_(self, other: "RaggedSparse") -> "RaggedSparse":
        """Takes copies of all three arrays in place of its own, so that it loads as a buffer."""
        if not isinstance(other, RaggedSparse) or other.shape != self.shape:
            found = other.shape if isinstance(other, RaggedSparse) else type(other).__name__
            raise RuntimeError(
                f"sparse_ext::copy_: expected a RaggedSparse of {self.shape}, got {found}"
            )
        if self.requires_grad or self._followers is not None:
            refuse("copy_ into a weight", "load_state_dict or set_pattern")
        copy = other.detach().to(self.device, self.dtype, copy=True)
        self._assign(copy._arguments()[:3], copy.shape, copy.layout)
        return self

    def pin_memory(self) -> "RaggedSparse":
        return self._with_indices(Tensor.pin_memory, self.values.pin_memory())

    def reshape(
        self,
        *shape: Any,
        layout: torch.layout | None = None,
        blocksize: Blocksize | None = None,
        dense_dim: int | None = None,
    ) -> Any:
        """Like `torch_sparse_ext.reshape`. The shape is a sequence, or its sizes one by one."""
        sizes = shape[0] if len(shape) == 1 and is_sequence(shape[0]) else shape
        blocksize = block_sides(blocksize)
        if layout == torch.sparse_coo:
            return self._call("reshape", ops._ragged.reshape_to_coo, sizes, blocksize, dense_dim)
        return self._call(
            "reshape", ops._ragged.reshape, sizes, layout, blocksize, dense_dim, layout=layout
        )

    def __matmul__(self, other: Any) -> Any:
        if is_sparse(other):
            return tse.matmul(self, other)
        return run("matmul", _MATMUL, *self._arguments(), other, True)

    def __rmatmul__(self, other: Any) -> Any:
        if is_sparse(other):
            return tse.matmul(other, self)
        return run("matmul", _MATMUL, *self._arguments(), other, False)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """Serves torch's functions, and the operators as torch.compile sees them."""
        options = dict(kwargs or {})
        args = (*args, *[options.pop(key) for key in _OPERANDS if key in options])
        if options.pop("out", None) is not None:
            refuse("out=", "the result")
        if function in TORCH_FUNCTIONS and not _private.may_have_swapped_operands():
            return TORCH_FUNCTIONS[function](*args, **options)
        is_ours = getattr(function, "namespace", None) == "sparse_ext"
        name = "" if is_ours else f"{getattr(function, '__name__', function)} "
        raise TypeError(
            f"sparse_ext::RaggedSparse: {name}expected a tensor here, got a RaggedSparse "
            "(pass its values, to_padded() or to_dense())"
        )

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        """As on a tensor, with one tensor at most. Without a matrix dimension the result is COO.

        An int or a plain slice of the first batch dimension shares the values.
        """
        return tse._indexing.subscript(self, index)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.unbind())

    def __reversed__(self) -> Iterator[Any]:
        return reversed(self.unbind())

    def __repr__(self) -> str:
        fields = _display.description(self) + _display.first_entries(self)
        return f"RaggedSparse({', '.join(fields)})"

    def __getstate__(self) -> dict[str, Any]:
        header = _stored.header(self.shape, self.layout)
        return dict(zip(_stored.KEYS, (header, *self._arguments()[:3]), strict=True))

    def __setstate__(self, state: dict[str, Any]) -> None:
        RaggedSparse.__init__(self, *_stored.arguments(state))


_private.register_pytree(
    RaggedSparse,
    _stored.ARRAYS,
    lambda ragged: [LAYOUTS.index(ragged.layout), *ragged.shape],
    lambda arrays, context: RaggedSparse._of(arrays, context[1:], LAYOUTS[context[0]]),
)
_stored.allow_numpy_sizes()
torch.serialization.add_safe_globals([RaggedSparse])
