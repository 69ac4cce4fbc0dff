"""Linear layers with sparse weights."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._core import stored as _stored
from .._core.arguments import run
from .._core.formats import Blocksize
from .._core.library import ops
from .._functional.conversion import ragged_from
from .._functional.front import shape_of
from .._internals import modules, tracing
from .._ragged.array import RaggedSparse, Sparse
from ._weight import SparseWeight, check_loadable, parameter_of

_LINEAR = ops._ragged.linear


def weight_from(
    name: str,
    weight: Tensor,
    layout: torch.layout,
    blocksize: Blocksize | None,
    mask: Sparse | None = None,
    index_dtype: torch.dtype | None = None,
) -> RaggedSparse:
    """A meta weight has no zeros to find, and so gets no entries."""
    shape = shape_of(name, "weight", weight)
    if getattr(weight, "is_meta", False):
        nowhere = torch.empty(len(shape), 0, dtype=torch.int64, device="cpu")
        empty = torch.sparse_coo_tensor(
            nowhere, [], shape, dtype=weight.dtype, device="cpu", check_invariants=False
        )
        return ragged_from(name, empty, layout, blocksize).to("meta")
    return ragged_from(name, weight.detach(), layout, blocksize, None, mask, index_dtype)


def _is_frozen(tensor: Tensor | None) -> bool:
    return isinstance(tensor, nn.Parameter) and not tensor.requires_grad


class SparseLinear(modules.Module):
    """`x @ weight.mT + bias`, with a sparse weight whose pattern training leaves alone.

    The weight is (*experts, out, in), the bias (*experts, out), and the input
    (*experts, tokens, in). A `compact` layer holds and saves its pattern in the fewest bytes.
    """

    __module__ = "torch_sparse_ext.nn"  # Saved files name the class.

    bias: nn.Parameter | None
    # The class of the layer that it stands for. A Conv1D, which is GPT-2's, has (in, out) weights.
    _dense_kind = "Linear"

    def __init__(
        self, weight: RaggedSparse, bias: Tensor | None = None, *, compact: bool = False
    ) -> None:
        super().__init__()
        self.weight = SparseWeight(weight, compact=compact)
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
        mask: Sparse | None = None,
        compact: bool = False,
    ) -> "SparseLinear":
        """Keeps the elements, or the blocks, of `weight` that are not zero, or that `mask` gives.

        A frozen Parameter stays frozen.
        """
        r = weight_from("SparseLinear.from_dense", weight, layout, blocksize, mask)
        # A subclass need not know `compact`.
        layer = cls(r, bias, compact=True) if compact else cls(r, bias)
        for given, own in ((weight, layer.weight.values), (bias, layer.bias)):
            if own is not None and _is_frozen(given):
                own.requires_grad_(False)
        return layer

    def forward(self, x: Tensor, offs: Tensor | None = None) -> Tensor:
        """With `offs`, `x` is (tokens, in), and expert i gets `x[offs[i - 1] : offs[i]]`."""
        if not torch.compiler.is_compiling() and (
            weight := modules.plain_child(self, "weight", SparseWeight)
        ):
            parameters = modules.tensors_of(self)[0]
            bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
            return run("SparseLinear", _LINEAR, *weight._arguments(), x, bias, offs)
        tracing.let_sizes_vary(self, "bias")
        is_compact = getattr(self.weight, "compact", False)
        reads_packed = is_compact and modules.plain_child(self, "weight", SparseWeight) is not None
        arguments = (self.weight if reads_packed else self.weight())._arguments()
        return run("SparseLinear", _LINEAR, *arguments, x, self.bias, offs)

    def set_pattern(self, mask: Sparse, *, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Stores the elements, or blocks, where the bool `mask` is true.

        What was stored keeps its value, gradient and state in `optimizer`. The rest gets zeros.
        """
        self.weight.set_pattern(mask, optimizer=optimizer)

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

    def _as_sparse_state(self, key: str, dense: Any) -> dict[str, Any]:
        shape = self.weight.shape[:: -1 if self._dense_kind == "Conv1D" else 1]
        if not isinstance(dense, Tensor) or dense.shape != shape:
            found = list(dense.shape) if isinstance(dense, Tensor) else type(dense).__name__
            raise RuntimeError(
                f"SparseLinear: expected {key!r} of shape {list(shape)}, got {found}"
            )
        dense = dense.mT if self._dense_kind == "Conv1D" else dense
        r = weight_from(
            "load_state_dict", dense, self.weight.layout, self.weight._as_held().blocksize
        )
        return {f"{key}.{name}": each for name, each in r.__getstate__().items()}

    def _load(
        self, state: dict[str, Any], prefix: str, assign: bool, load: Callable[[], bool]
    ) -> None:
        key = f"{prefix}weight"
        if key in state and not any(f"{key}.{name}" in state for name in _stored.KEYS):
            state.update(self._as_sparse_state(key, state.pop(key)))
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


class _WithoutAWeight(nn.Linear):
    def __init__(self) -> None:
        nn.Module.__init__(self)


class Linear(SparseLinear, _WithoutAWeight):  # type: ignore[misc]
    """A SparseLinear that is also a `torch.nn.Linear`, for libraries that look for those."""

    __module__ = "torch_sparse_ext.nn"

    def forward(self, input: Tensor, offs: Tensor | None = None) -> Tensor:
        # A float16 T5 keeps some layers in float32, and casts their input only for a tensor weight.
        is_half = isinstance(input, Tensor) and input.dtype == torch.float16
        if is_half and self.weight.dtype == torch.float32:
            input = input.float()
        return SparseLinear.forward(self, input, offs)

    def reset_parameters(self) -> None:
        """Draws the stored values and the bias as `torch.nn.Linear` does."""
        bound = 1 / math.sqrt(max(self.in_features, 1))
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)


torch.serialization.add_safe_globals([Linear, SparseLinear, SparseWeight])
