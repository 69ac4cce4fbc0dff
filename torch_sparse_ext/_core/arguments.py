"""Turns what users pass into what operators take, and names the called function in errors."""

import functools
import operator
import re
from collections.abc import Callable, Sequence
from numbers import Number
from typing import TYPE_CHECKING, Any, TypeVar, Union

import torch
from torch import Tensor

if TYPE_CHECKING:
    from numpy import ndarray

# An (ndim, n) array, or a vector for each dimension.
Triplets = Union[Tensor, "ndarray", Sequence[Union[Tensor, "ndarray", Sequence[int]]]]

F = TypeVar("F", bound=Callable[..., Any])

_OPERATOR = re.compile(r"^sparse_ext::\S+: ")
_WRONG_TYPE = re.compile(r"^sparse_ext::\S+\(\) (?:Expected|expected) (.*)")


def run(name: str, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Calls an operator on behalf of the public function `name`."""
    if torch.compiler.is_dynamo_compiling():
        return function(*arguments, **options)
    try:
        return function(*arguments, **options)
    except (RuntimeError, IndexError, TypeError) as error:
        if wrong_type := _WRONG_TYPE.match(str(error)):
            error.args = (f"sparse_ext::{name}: expected {wrong_type[1]}",)
        elif _OPERATOR.match(str(error)):
            error.args = (_OPERATOR.sub(f"sparse_ext::{name}: ", str(error)),)
        raise


def integer(name: str, argument: str, value: Any) -> int:
    """NumPy's integers become Python's, and symbolic ones stay."""
    if isinstance(value, (int, torch.SymInt)):
        return value  # type: ignore[return-value]
    if not hasattr(value, "__index__"):
        raise TypeError(
            f"sparse_ext::{name}: expected {argument} to be an int, got {type(value).__name__}"
        )
    return operator.index(value)


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float, complex, Number, torch.SymInt, torch.SymFloat))


def as_alpha(alpha: Any) -> Any:
    """Like torch, operators take a NumPy scalar or a 0-d tensor for a number."""
    is_array = not isinstance(alpha, (int, float, complex)) and getattr(alpha, "ndim", None) == 0
    return alpha.item() if is_array and not getattr(alpha, "requires_grad", False) else alpha


def with_torchs_names(options: dict[str, Any]) -> dict[str, Any]:
    """torch's functions also take NumPy's names for two arguments."""
    names = {"axis": "dim", "keepdims": "keepdim"}
    return {key if names.get(key, key) in options else names[key]: x for key, x in options.items()}


def takes_numpys_names(function: F) -> F:
    @functools.wraps(function)
    def renaming(*arguments: Any, **options: Any) -> Any:
        return function(*arguments, **(with_torchs_names(options) if options else options))

    return renaming  # type: ignore[return-value]


def breaks_the_graph(function: F) -> F:
    """As torch.compiler.disable, which would take seconds to import Dynamo for everyone."""

    @functools.wraps(function)
    def untraced(*arguments: Any, **options: Any) -> Any:
        own = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return own(*arguments, **options)

    return untraced  # type: ignore[return-value]


def wrapped_dim(name: str, dim: int, rank: int) -> int:
    dim = integer(name, "a dimension", dim)
    rank = max(rank, 1)  # As in torch, a scalar has a dimension 0.
    if not -rank <= dim < rank:
        raise IndexError(
            f"sparse_ext::{name}: expected a dimension in the range [{-rank}, {rank - 1}], "
            f"got {dim}"
        )
    return dim % rank


def is_sequence(value: Any) -> bool:
    return isinstance(value, (tuple, list, range)) or getattr(value, "ndim", 0) > 0


def integers(name: str, argument: str, value: Any) -> list[int]:
    """One integer, or a sequence or array of them."""
    return [integer(name, argument, each) for each in (value if is_sequence(value) else [value])]


def block_sides(blocksize: Any) -> Any:
    """Operators take one of Python's integers for both sides, but not one of NumPy's."""
    if blocksize is None or isinstance(blocksize, (int, tuple, list)) or is_sequence(blocksize):
        return blocksize
    return (blocksize, blocksize)


def tensor_of(array: Any) -> Tensor:
    """On a NumPy array's memory, unless torch could not use it or must not write to it."""
    is_usable = array.flags.writeable and array.flags.c_contiguous and array.dtype.isnative
    if not is_usable or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    tensor = torch.from_numpy(array)
    # With one element or none, NumPy calls any stride contiguous. torch's invariant check does not.
    return tensor if array.size > 1 else tensor.new_empty(array.shape).copy_(tensor)


def index_tensors(name: str, indices: Any, values: Any) -> list[Tensor]:
    """Triplet indices as an (ndim, n) tensor or a vector for each dimension, in a list."""
    if isinstance(indices, Tensor):
        return [indices]

    def converted(index: Any) -> Tensor:
        if isinstance(index, Tensor):
            return index
        try:
            is_array = hasattr(index, "__array_interface__")
            tensor = tensor_of(index) if is_array else torch.tensor(index, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(
                f"sparse_ext::{name}: expected indices to hold integers, got {index!r:.80}"
            ) from error
        holds_integers = not (tensor.is_floating_point() or tensor.is_complex())
        if tensor.numel() == 0 or (
            holds_integers and tensor.dtype not in (torch.int32, torch.bool)
        ):
            tensor = tensor.long()
        return tensor.to(values.device) if isinstance(values, Tensor) else tensor

    return [converted(index) for index in (indices if isinstance(indices, Sequence) else [indices])]
