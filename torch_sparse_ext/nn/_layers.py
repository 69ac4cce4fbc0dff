"""The linear layer with a sparse weight."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from .._core import stored
from .._core.arguments import run
from .._core.formats import Blocksize
from .._core.library import ops
from .._functional.conversion import ragged_from
from .._functional.front import shape_of
from .._internals import modules, tracing
from .._ragged.array import RaggedSparse, Sparse
from . import _optimizers
from ._parameters import check_loadable, parameter_like, parameter_of
from ._steps import Step, commit, copying
from ._weight import SparseWeight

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


class Linear(modules.Module, nn.Linear):  # type: ignore[misc]
    """`x @ weight.mT + bias`, with a sparse weight whose pattern training leaves alone.

    The weight is (*experts, out, in), the bias (*experts, out), and the input
    (*experts, tokens, in). A `compact` layer holds and saves its pattern in the fewest bytes.
    """

    __module__ = "torch_sparse_ext.nn"  # Saved files name the class.

    weight: SparseWeight  # type: ignore[assignment]
    bias: nn.Parameter | None  # type: ignore[assignment]
    # The class of the layer that it has replaced. GPT-2's Conv1D has (in, out) weights.
    _dense_kind: str | None = None

    def __init__(
        self, weight: RaggedSparse, bias: Tensor | None = None, *, compact: bool = False
    ) -> None:
        nn.Module.__init__(self)  # torch's Linear would make a dense weight.
        self.weight = SparseWeight(weight, compact=compact)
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
    ) -> "Linear":
        """Keeps the elements, or the blocks, of `weight` that are not zero, or that `mask` gives.

        A frozen Parameter stays frozen.
        """
        r = weight_from("SparseLinear.from_dense", weight, layout, blocksize, mask)
        layer = cls(r, bias, compact=compact)
        for given, own in ((weight, layer.weight.values), (bias, layer.bias)):
            if own is not None and _is_frozen(given):
                own.requires_grad_(False)
        return layer

    def forward(  # type: ignore[override]
        self, x: Tensor | None = None, offs: Tensor | None = None, *, input: Tensor | None = None
    ) -> Tensor:
        """With `offs`, `x` is (tokens, in), and expert i gets `x[offs[i - 1] : offs[i]]`.

        `input` is torch's name for `x`.
        """
        x = input if x is None else x
        tracing.let_sizes_vary(self, "bias")
        parameters, _, children = modules.tables_of(self)
        operands = children["weight"]._operands()
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        # A float16 T5 keeps some layers in float32, and casts their input only for a tensor weight.
        if self._dense_kind and isinstance(x, Tensor) and x.dtype == torch.float16:
            x = x.float() if operands[2].dtype == torch.float32 else x
        return run("SparseLinear", _LINEAR, *operands, x, bias, offs)

    def set_pattern(self, mask: Sparse, *, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Stores the elements, or blocks, where `mask` is true. See `SparseWeight.set_pattern`."""
        self.weight.set_pattern(mask, optimizer=optimizer)

    def reset_parameters(self) -> None:
        """Draws the stored values and the bias as `torch.nn.Linear` does."""
        bound = 1 / math.sqrt(max(self.in_features, 1))
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            return super().__setattr__(name, value)
        old = modules.tables_of(self)[2].get("weight")
        if isinstance(value, RaggedSparse) and old is not None:
            value = SparseWeight(value, compact=old.compact).requires_grad_(old.requires_grad)
        if not isinstance(value, SparseWeight):
            raise TypeError(
                "SparseLinear: expected a RaggedSparse or a SparseWeight as the weight, got "
                f"{type(value).__name__}; use weight.copy_, to_ragged, or densify the layer"
            )
        if value._as_held().dense_dim != 0:
            raise RuntimeError(f"SparseLinear: expected a weight with dense_dim 0, got {value}")
        value._is_in_a_layer = True
        super().__setattr__(name, value)
        self.out_features, self.in_features = value.shape[-2:]
        if old is not None and old is not value:
            _optimizers.retire(old.values, "SparseLinear")

    def _check_bias(self, bias: Any) -> None:
        expected = self.weight.shape[:-1]
        if not isinstance(bias, Tensor) or bias.layout != torch.strided or bias.shape != expected:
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

    def _steps_to_load_bias(self, state: dict[str, Any], key: str, assign: bool) -> list[Step]:
        parameters = modules.tables_of(self)[0]
        if key not in state or parameters.get("bias") is None:
            return []
        loaded, state[key] = state[key], modules.LOADED
        self._check_bias(loaded)
        if assign:
            bias = parameter_like(parameters["bias"], loaded)
            return [functools.partial(parameters.update, bias=bias)]
        check_loadable(key, loaded, parameters["bias"])
        return [copying(parameters["bias"], loaded)]

    def _load(self, state: dict[str, Any], prefix: str, assign: bool) -> None:
        key = f"{prefix}weight"
        if key in state and not any(f"{key}.{name}" in state for name in stored.KEYS):
            state.update(self._as_sparse_state(key, state.pop(key)))
        elif stored.is_notice(state.get(key)):
            del state[key]
        steps = self.weight._steps_to_load(state, f"{key}.", assign)
        commit(steps + self._steps_to_load_bias(state, f"{prefix}bias", assign))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.weight = self.weight


SparseLinear = Linear

torch.serialization.add_safe_globals(
    [Linear, (Linear, "torch_sparse_ext.nn.SparseLinear"), SparseWeight]
)
