"""Modules with sparse weights, which optimizers, DDP, deepcopy and torch.compile all accept."""

from typing import Any

import torch
from torch import Tensor, nn

from . import _stored
from ._conversion import to_ragged
from ._formats import Blocksize
from ._ragged import RaggedSparse

__all__ = ["SparseLinear", "SparseWeight"]


def _parameter(tensor: Tensor) -> nn.Parameter:
    data = tensor.detach().clone(memory_format=torch.contiguous_format)
    return nn.Parameter(data, requires_grad=data.is_floating_point() or data.is_complex())


def _replace_data(parameter: nn.Parameter, like: Tensor) -> None:
    """Resizes in place, so that optimizers keep their hold on the parameter."""
    dtype = parameter.dtype
    parameter.grad = None
    # Autograd remembers a leaf's shape for as long as an old graph lives, unless its dtype changes.
    parameter.data = parameter.new_empty(
        0, dtype=torch.half if dtype != torch.half else torch.float
    )
    parameter.data = parameter.new_empty(like.shape, dtype=dtype)


class SparseWeight(nn.Module):
    """A trainable copy of a RaggedSparse: a `values` Parameter, and buffers for the pattern.

    Calling it gives the RaggedSparse. `load_state_dict` takes any pattern of the same shape.
    """

    values: nn.Parameter
    compressed_indices: Tensor
    plain_indices: Tensor
    format: Tensor

    def __init__(self, r: RaggedSparse) -> None:
        super().__init__()
        if not isinstance(r, RaggedSparse):
            raise TypeError(f"SparseWeight: expected a RaggedSparse, got {type(r).__name__}")
        self.shape, self.layout = r.shape, r.layout
        self.values = _parameter(r.values)
        self.register_buffer("compressed_indices", r.compressed_indices.clone())
        self.register_buffer("plain_indices", r.plain_indices.clone())
        self.register_buffer(
            "format", torch.tensor(_stored.header(r.shape, r.layout), device=r.device)
        )

    def forward(self) -> RaggedSparse:
        arrays = self.compressed_indices, self.plain_indices, self.values
        return RaggedSparse._of(arrays, self.shape, self.layout)

    def extra_repr(self) -> str:
        return repr(self.forward()).removeprefix("RaggedSparse(").removesuffix(")")

    def _checked(self, state_dict: dict[str, Any], prefix: str) -> RaggedSparse | None:
        """What `state_dict` holds for this module, if anything. Raises if it cannot be loaded."""
        stored = {
            key: state_dict[prefix + key] for key in _stored.KEYS if prefix + key in state_dict
        }
        if not stored:
            return None
        try:
            loaded = RaggedSparse(*_stored.arguments(stored))
            if (loaded.shape, loaded.dense_dim) != (self.shape, self.forward().dense_dim):
                raise RuntimeError(f"expected the shape of {self.forward()}, got {loaded}")
        except RuntimeError as error:
            raise RuntimeError(f"cannot load '{prefix}*' into a SparseWeight: {error}") from error
        return loaded

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        loaded = self._checked(state_dict, prefix)
        if loaded is not None:
            self.layout = loaded.layout
            if loaded.values.shape != self.values.shape:
                _replace_data(self.values, loaded.values)
            for key in ("compressed_indices", "plain_indices"):
                old, new = getattr(self, key), getattr(loaded, key)
                if (old.shape, old.dtype) != (new.shape, new.dtype):
                    setattr(self, key, old.new_empty(new.shape, dtype=new.dtype))
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not self.format.is_meta:
            self._checked({key: getattr(self, key) for key in _stored.KEYS}, "")


class SparseLinear(nn.Module):
    """`x @ weight.mT + bias`, with a sparse weight whose pattern training leaves alone.

    The weight is (*experts, out, in), the bias (*experts, out), and the input
    (*experts, tokens, in). With a 2-D weight it is a drop-in for `torch.nn.Linear`.
    """

    bias: nn.Parameter | None

    def __init__(self, weight: RaggedSparse, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight = SparseWeight(weight)
        if weight.dense_dim != 0:
            raise RuntimeError(f"SparseLinear: expected a weight with dense_dim 0, got {weight}")
        self.out_features, self.in_features = weight.shape[-2:]
        if bias is not None:
            self._check_bias(bias)
        self.register_parameter("bias", None if bias is None else _parameter(bias))

    @classmethod
    def from_dense(
        cls,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        layout: torch.layout,
        blocksize: Blocksize | None = None,
    ) -> "SparseLinear":
        """Keeps the elements, or the blocks, of a pruned `weight` that are not zero."""
        return cls(to_ragged(weight.detach(), layout, blocksize), bias)

    def forward(self, x: Tensor) -> Tensor:
        out = self.weight().mT._multiply(x, False)
        if self.bias is None:
            return out
        has_tokens = self.bias.dim() > 1 and x.dim() > 1
        return out + (self.bias.unsqueeze(-2) if has_tokens else self.bias).to(out.dtype)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"

    def _check_bias(self, bias: Any) -> None:
        expected = self.weight.shape[:-1]
        if not isinstance(bias, Tensor) or bias.shape != expected:
            found = list(bias.shape) if isinstance(bias, Tensor) else type(bias).__name__
            raise RuntimeError(
                f"SparseLinear: expected a bias of shape {list(expected)}, got {found}"
            )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # Everything is checked before anything is loaded.
        self.weight._checked(state_dict, f"{prefix}weight.")
        if f"{prefix}bias" in state_dict:
            self._check_bias(state_dict[f"{prefix}bias"])
        super()._load_from_state_dict(state_dict, prefix, *rest)


torch.serialization.add_safe_globals([SparseLinear, SparseWeight])
