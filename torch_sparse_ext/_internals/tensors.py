"""Facts about tensors and operators that torch keeps to itself."""

from typing import Any

import torch
from torch import Tensor

# Where torch.func takes a composite operator apart, before it wraps or maps any argument.
COMPOSITE_KEYS = ("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode")

# Of a tensor's storage. `data_ptr()` asks for a pointer to write through, which operators notice.
address_of = torch._C._data_address  # type: ignore[attr-defined]

_LAYOUT_NUMBERS = {
    torch.sparse_csr: 2,
    torch.sparse_csc: 4,
    torch.sparse_bsr: 5,
    torch.sparse_bsc: 6,
}


def layout_number(layout: torch.layout) -> Any:
    """c10::Layout's. An operator takes one in a fraction of the time that a torch.layout takes."""
    return _LAYOUT_NUMBERS.get(layout, layout)


def coo_arrays(coo: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and values. The public accessors refuse an uncoalesced tensor."""
    return coo._indices(), coo._values()


def version_of(tensor: Tensor) -> int | None:
    """What shows a change in place without reading the tensor. An inference tensor has none."""
    return None if tensor.is_inference() else tensor._version


def base_of(tensor: Any) -> Tensor | None:
    """The tensor that it is a view of, if it is one."""
    return getattr(tensor, "_base", None)


def is_transformed(tensor: Any) -> bool:
    """Whether torch.func or forward mode has hold of it."""
    return isinstance(tensor, Tensor) and (
        torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or (
            torch.autograd.forward_ad._current_level >= 0
            and tensor.layout == torch.strided
            and torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
        )
    )


def require(condition: bool, message: str) -> None:
    """The only way to state a fact about sizes that depend on data, when they are traced."""
    if torch.compiler.is_compiling():
        torch._check(condition)
    elif not condition:
        raise RuntimeError(message)


def has_data(tensor: Tensor) -> bool:
    """Whether it is neither traced, transformed nor on the meta device."""
    return (
        not torch.compiler.is_compiling()
        and type(tensor) in (Tensor, torch.nn.Parameter)
        and not tensor.is_meta
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def unwrapped(tensor: Tensor) -> Tensor:
    """Without the wrappers of torch.func."""
    while not torch.compiler.is_compiling() and torch._C._functorch.is_functorch_wrapped_tensor(
        tensor
    ):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def require_all(flags: Tensor, message: str) -> None:
    """A check that can be traced, and for which the host does not wait."""
    torch._assert_async(unwrapped(flags).all(), message)


def require_equal(a: Tensor, b: Tensor, message: str) -> None:
    if a.shape != b.shape:
        raise RuntimeError(message)
    require_all(a == b.to(a.device), message)


def map_tensors(kind: type, function: Any, nested: Any) -> Any:
    """`nested` with `function` applied to each tensor of that kind."""
    return torch.utils._pytree.tree_map_only(kind, function, nested)
