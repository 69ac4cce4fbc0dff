"""Modules with sparse weights, which optimizers, DDP, deepcopy and torch.compile all accept."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from . import _private
from ._arguments import run
from ._conversion import ragged_from
from ._formats import Blocksize
from ._library import ops
from ._ragged import RaggedSparse
from ._weight import SparseWeight, check_loadable, parameter_of

__all__ = ["SparseLinear", "SparseWeight"]

_LINEAR = ops._ragged.linear


class SparseLinear(_private.Module):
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
        self.register_parameter("bias", None if bias is None else parameter_of(bias))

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
        return cls(ragged_from("SparseLinear.from_dense", weight.detach(), layout, blocksize), bias)

    def forward(self, x: Tensor) -> Tensor:
        if not torch.compiler.is_compiling() and (
            weight := _private.plain_child(self, "weight", SparseWeight)
        ):
            parameters = _private.tensors_of(self)[0]
            bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
            return run("SparseLinear", _LINEAR, *weight._arguments(), x, bias)
        _private.let_sizes_vary(self, "bias")
        return run("SparseLinear", _LINEAR, *self.weight()._arguments(), x, self.bias)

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

    def _load(
        self, state: dict[str, Any], prefix: str, assign: bool, load: Callable[[], bool]
    ) -> None:
        # Everything is checked before anything is loaded.
        self.weight._checked(state, f"{prefix}weight.", assign)
        if f"{prefix}bias" in state:
            self._check_bias(state[f"{prefix}bias"])
            if self.bias is not None and not assign:
                check_loadable(f"{prefix}bias", state[f"{prefix}bias"], self.bias)
        load()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.out_features, self.in_features = int(self.out_features), int(self.in_features)


torch.serialization.add_safe_globals([SparseLinear, SparseWeight])
