"""RaggedSparse: a batch of compressed matrices with no padding."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.types import Device

from .._core import stored
from .._core.arguments import (
    F,
    Triplets,
    block_sides,
    index_tensors,
    integers,
    run,
    with_torchs_names,
)
from .._core.errors import refusal, refuse
from .._core.formats import BLOCKED, LAYOUTS, TRANSPOSED, Arrays, Blocksize, Format
from .._core.library import ops
from .._internals import dynamo_operators, registries, tensors
from . import display
from .attributes import TensorAttributes
from .loans import BorrowedValues, Loan, loan_of
from .methods import TORCH_FUNCTIONS, Methods, implements

_OPERANDS = ("input", "other", "exponent", "mat1", "mat2")  # As torch names them.


class RaggedSparse(Methods, TensorAttributes, dynamo_operators.AskedFirst):
    """A batch of CSR, CSC, BSR or BSC matrices, each with its own number of entries.

    The batch is one compressed matrix whose compressed axis runs through all its matrices:

    - `compressed_indices`: (matrices * lines + 1,) offsets into the next two
    - `plain_indices`: (total_nse,), sorted and unique within each line
    - `values`: (total_nse, *blocksize, *dense_shape), which carries the gradient

    The last blocks of a bool mask may overhang its shape. What they hold there is never read.

    The constructor checks its arguments and copies nothing. The methods that compute are listed in
    `Methods`.
    """

    __module__ = "torch_sparse_ext"  # Saved files name the class.

    compressed_indices: Tensor
    plain_indices: Tensor
    values: Tensor = BorrowedValues()  # type: ignore[assignment]
    shape: torch.Size
    layout: torch.layout
    _loan: Loan | None = None  # If `values` are a layer's.
    _may_be_rounded = False  # True of a mask from release 0.2, which did not know its true shape.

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

    def _assign(
        self, arrays: Arrays, shape: Sequence[int], layout: torch.layout, loan: Loan | None = None
    ) -> None:
        self.compressed_indices, self.plain_indices, values = arrays
        self._hold(values, loan)
        self.shape = shape if isinstance(shape, torch.Size) else torch.Size(shape)
        self.layout = layout

    @staticmethod
    def _of(
        arrays: Arrays, shape: Sequence[int], layout: torch.layout, loan: Loan | None = None
    ) -> "RaggedSparse":
        """Skips the checks. Operators check whatever they read."""
        ragged = object.__new__(RaggedSparse)
        ragged._assign(arrays, shape, layout, loan)
        return ragged

    @staticmethod
    def _from_operator(result: Any, layout: torch.layout, input: Any = None) -> "RaggedSparse":
        """`result` is the three arrays, and a tensor with the shape if that is not the input's."""
        ragged = object.__new__(RaggedSparse)
        ragged.compressed_indices, ragged.plain_indices, values, shaped = result
        ragged._hold(values)
        ragged.shape, ragged.layout = (input if shaped is None else shaped).shape, layout
        return ragged

    @staticmethod
    def from_triplets(
        values: Tensor,
        indices: Triplets,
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
            self.layout if torch.compiler.is_compiling() else tensors.layout_number(self.layout)
        )
        return self.compressed_indices, self.plain_indices, self.values, shape, layout

    def _hold(self, values: Tensor, loan: Loan | None = None) -> None:
        if loan is None and not torch.compiler.is_compiling():
            loan = loan_of(values)
        if loan is None:
            self.values = values
        else:
            self._loan, self._borrowed = loan, values

    def _call(
        self, name: str, operator: Any, *arguments: Any, layout: torch.layout | None = None
    ) -> Any:
        """An overload of `_ragged`, for the public function `name`. `layout` is its result's."""
        result = run(name, operator, *self._arguments(), *arguments)
        if isinstance(result, Tensor) or len(result) == 2:
            return result
        if len(result) == 1:
            return result[0]
        return RaggedSparse._from_operator(result, self.layout if layout is None else layout, self)

    def _with(self, values: Tensor) -> "RaggedSparse":
        return self._with_arrays((self.compressed_indices, self.plain_indices, values))

    def _with_arrays(self, arrays: Arrays, loan: Loan | None = None) -> "RaggedSparse":
        """Of the same pattern and dense shape."""
        if arrays[2].dtype != torch.bool and self._overhangs():
            return self._cropped(RaggedSparse._of(arrays, self._format().shape, self.layout))
        result = RaggedSparse._of(arrays, self.shape, self.layout, loan)
        if self._may_be_rounded:
            result._may_be_rounded = True
        return result

    def _overhangs(self) -> bool:
        is_mask = self.layout in BLOCKED and self.values.dtype == torch.bool
        return is_mask and self._format().shape != tuple(self.shape)

    def _in_whole_blocks(self) -> "RaggedSparse":
        return RaggedSparse._of(self._arguments()[:3], self._format().shape, self.layout)

    def _as_own_mask(self, saved: "RaggedSparse") -> "RaggedSparse":
        """If release 0.2 saved this mask, with its shape rounded up: that with the true shape."""
        is_rounded = self._overhangs() and saved._format() == self._format()
        return (
            RaggedSparse._of(saved._arguments()[:3], self.shape, self.layout)
            if is_rounded
            else saved
        )

    def _cropped(self, whole: "RaggedSparse") -> Any:
        """Only a mask may overhang, so `whole`, which has this pattern, gets smaller blocks."""
        return whole[tuple(slice(size) for size in self.shape)]

    def _with_indices(self, function: Callable[[Tensor], Tensor], values: Tensor) -> "RaggedSparse":
        """`function` copies the indices, or leaves them."""
        compressed, plain = function(self.compressed_indices), function(self.plain_indices)
        if not torch.compiler.is_compiling() and plain is not self.plain_indices:
            ops._own_pattern.default(compressed, plain)
        return self._with_arrays((compressed, plain, values))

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
        row = self.ndim - self.dense_dim - 2
        shape = (*self.shape[:row], self.shape[row + 1], self.shape[row], *self.shape[row + 2 :])
        values = self.values.transpose(1, 2) if self.layout in BLOCKED else self.values
        arrays = self.compressed_indices, self.plain_indices, values
        return RaggedSparse._of(arrays, shape, TRANSPOSED[self.layout])

    @property
    def grad(self) -> "RaggedSparse | None":
        """`values.grad` on the same pattern, or None."""
        return None if self.values.grad is None else self._with(self.values.grad)

    @property
    def real(self) -> "RaggedSparse":
        return self._with(self.values.real)

    @property
    def imag(self) -> "RaggedSparse":
        return self._with(self.values.imag)

    @property
    def T(self) -> "RaggedSparse":
        return self.mT if self.ndim == 2 else self.permute(list(reversed(range(self.ndim))))

    @property
    def mH(self) -> "RaggedSparse":
        return self.mT.conj()

    def to_dense(self) -> Tensor:
        return self._call("to_dense", ops._ragged.to_dense)

    def to_padded(self, nse: int | None = None) -> Tensor:
        """A torch tensor whose matrices are padded with explicit zeros, to `nse` or the largest."""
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
        if self._overhangs() and (values.dtype != torch.bool or values.dim() > leading):
            return self._cropped(self._in_whole_blocks().with_values(values))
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

    def cpu(self) -> "RaggedSparse":
        return self.to("cpu")

    def cuda(self, device: Device = None, non_blocking: bool = False) -> "RaggedSparse":
        return self.to("cuda" if device is None else device, non_blocking=non_blocking)

    def requires_grad_(self, requires_grad: bool = True) -> "RaggedSparse":
        self.values.requires_grad_(requires_grad)
        return self

    def detach(self) -> "RaggedSparse":
        arrays = self.compressed_indices, self.plain_indices, self.values.detach()
        is_lent = self._loan is not None and self._loan.last_values is None
        return self._with_arrays(arrays, self._loan if is_lent else None)

    def clone(self) -> "RaggedSparse":
        return self._with_indices(torch.clone, self.values.clone())

    def copy_(self, other: "RaggedSparse") -> "RaggedSparse":
        """Takes copies of all three arrays in place of its own, so that it loads as a buffer."""
        if isinstance(other, RaggedSparse) and other._may_be_rounded:
            other = self._as_own_mask(other)
        if not isinstance(other, RaggedSparse) or other.shape != self.shape:
            found = other.shape if isinstance(other, RaggedSparse) else type(other).__name__
            raise RuntimeError(
                f"sparse_ext::copy_: expected a RaggedSparse of {self.shape}, got {found}"
            )
        if self.requires_grad or self._loan is not None:
            refuse("copy_ into a weight", "load_state_dict or set_pattern")
        copy = other.detach().to(self.device, self.dtype, copy=True)
        self._assign(copy._arguments()[:3], copy.shape, copy.layout)
        return self

    def pin_memory(self) -> "RaggedSparse":
        return self._with_indices(Tensor.pin_memory, self.values.pin_memory())

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """Serves torch's functions, and the operators as torch.compile sees them."""
        options = with_torchs_names(kwargs or {})
        args = (*args, *[options.pop(key) for key in _OPERANDS if key in options])
        if options.pop("out", None) is not None:
            refuse("out=", "the result")
        name = getattr(function, "__name__", function)
        if getattr(function, "namespace", None) == "sparse_ext":
            raise TypeError("sparse_ext::RaggedSparse: expected a tensor here, got a RaggedSparse")
        if function not in TORCH_FUNCTIONS or dynamo_operators.may_have_swapped_operands():
            refuse(f"{name} of a RaggedSparse", "to_dense() first")
        try:
            return TORCH_FUNCTIONS[function](*args, **options)
        except (TypeError, AttributeError) as error:
            if str(error).startswith("sparse_ext::"):
                raise
            raise TypeError(
                f"sparse_ext::{name}: these arguments are not supported with a RaggedSparse; use "
                f"to_dense() first ({error})"
            ) from error

    if not TYPE_CHECKING:  # A type checker would take every name for an attribute.

        def __getattr__(self, name: str) -> NoReturn:
            if name.startswith("_") or not hasattr(Tensor, name):
                raise AttributeError(f"'RaggedSparse' object has no attribute '{name}'")
            raise AttributeError(refusal(f"{name} of a RaggedSparse", "to_dense() first"))

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.unbind())

    def __reversed__(self) -> Iterator[Any]:
        return reversed(self.unbind())

    # Python's and NumPy's defaults for these would give wrong answers.

    __array_ufunc__ = None  # NumPy's operators then give up, and do not treat it as one object.

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse("conversion to a NumPy array", "to_dense() or to_scipy()")

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        """torch.tensor tries this before it takes an object for a nested list."""
        refuse("conversion to a strided array", "to_dense()")

    __dlpack_device__ = __dlpack__

    def __bool__(self) -> NoReturn:
        refuse("a truth value", "`is None`, or values.any()")

    def __contains__(self, item: object) -> NoReturn:
        refuse("`in`", "values or to_dense()")

    def __setitem__(self, index: object, value: object) -> NoReturn:
        refuse("assignment to a part", "with_values, filter, + or cat")

    def __repr__(self) -> str:
        fields = display.description(self) + display.first_entries(self)
        return f"RaggedSparse({', '.join(fields)})"

    def __getstate__(self) -> dict[str, Any]:
        header = stored.header(self.shape, self.layout)
        state = dict(zip(stored.KEYS, (header, *self._arguments()[:3]), strict=True))
        is_mask = self.layout in BLOCKED and self.dtype == torch.bool
        return (
            state | {stored.HAS_TRUE_SHAPE: True} if is_mask and not self._may_be_rounded else state
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        RaggedSparse.__init__(self, *stored.arguments(state))
        if self.layout in BLOCKED and self.dtype == torch.bool:
            self._may_be_rounded = stored.HAS_TRUE_SHAPE not in state


Sparse = Tensor | RaggedSparse


def is_sparse(x: object) -> bool:
    return isinstance(x, RaggedSparse) or (isinstance(x, Tensor) and x.layout != torch.strided)


def method(*names: str, also: Sequence[Callable[..., Any]] = ()) -> Callable[[F], F]:
    """Makes a function these methods of RaggedSparse, and what torch's functions `also` do."""

    def register(function: F) -> F:
        for name in names:
            assert name in Methods.__annotations__, f"{name} is missing from the table of methods"
            setattr(RaggedSparse, name, function)
        return implements(*also)(function)

    return register


registries.register_pytree(
    RaggedSparse,
    stored.ARRAYS,
    lambda ragged: [LAYOUTS.index(ragged.layout), *ragged.shape],
    lambda arrays, context: RaggedSparse._of(arrays, context[1:], LAYOUTS[context[0]]),
)
torch.serialization.add_safe_globals([RaggedSparse])
implements(torch.clone)(lambda r: r.clone())
implements(torch.detach)(lambda r: r.detach())
implements(torch.numel)(RaggedSparse.numel)
implements(torch.is_floating_point)(RaggedSparse.is_floating_point)
implements(torch.is_complex)(RaggedSparse.is_complex)
