"""SparseWeight: a RaggedSparse as a module's state."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._core import packing as _compact
from .._core import stored as _stored
from .._core.library import ops
from .._internals import modules, tensors, tracing
from .._ragged import display as _display
from .._ragged.array import RaggedSparse, Sparse
from . import _optimizers, _repattern
from ._like_a_tensor import LikeATensor

Indices = tuple[Tensor, Tensor]

_INDICES = ("compressed_indices", "plain_indices")
_BUFFERS = (*_INDICES, "format")
_UNSAVED = ("_header", "_checked_format", "_checked_version", "_followers")


def parameter_of(tensor: Tensor) -> nn.Parameter:
    data = tensor.detach().clone(memory_format=torch.contiguous_format)
    return nn.Parameter(data, requires_grad=data.is_floating_point() or data.is_complex())


def check_loadable(key: str, loaded: Tensor, into: Tensor) -> None:
    """Refuses what torch would fail to copy only after it had copied something else."""
    if loaded.is_meta and not into.is_meta:
        raise RuntimeError(f"expected {key!r} to have data, got a meta tensor (pass assign=True)")
    if _is_sharded(loaded) != _is_sharded(into):
        raise RuntimeError(
            f"expected {key!r} to be a {type(into.data).__name__}, got {type(loaded).__name__}"
        )
    if _is_sharded(into) and loaded.shape != into.shape:
        raise RuntimeError(
            f"expected {key!r} to have the sharded shape {list(into.shape)}, got "
            f"{list(loaded.shape)}; load another NSE before sharding"
        )


def _is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def _set_data(parameter: nn.Parameter, data: Tensor, grad: Tensor | None = None) -> None:
    """In place, so that optimizers keep their hold on the parameter."""
    parameter.grad = None
    with torch.inference_mode(parameter.is_inference()):
        # Autograd remembers a leaf's shape for as long as an old graph lives, unless its dtype
        # changes. That also drops DDP's hook.
        if data.shape != parameter.shape:
            other = torch.half if data.dtype != torch.half else torch.float
            parameter.data = data.new_empty(0, dtype=other)
        parameter.data = data
    parameter.grad = grad


class SparseWeight(modules.Module, LikeATensor):
    """A trainable copy of a RaggedSparse: a `values` Parameter, and buffers for the pattern.

    Calling it gives the RaggedSparse. `load_state_dict` takes any pattern of the same shape. A
    `compact` one holds its plain indices as a bitmap or as short ones; a call unpacks them.
    """

    __module__ = "torch_sparse_ext.nn"  # Saved files name the class.

    layout: torch.layout
    values: nn.Parameter
    compressed_indices: Tensor
    plain_indices: Tensor
    format: Tensor
    compact = False

    def __init__(self, r: RaggedSparse, *, compact: bool = False) -> None:
        super().__init__()
        if not isinstance(r, RaggedSparse):
            raise TypeError(f"SparseWeight: expected a RaggedSparse, got {type(r).__name__}")
        self.shape = r.shape
        self._followers = weakref.WeakValueDictionary[int, RaggedSparse]()
        self.values = parameter_of(r.values)
        self.compact = compact
        self._set_pattern(r.layout, self._indices_for(r), r.device)

    def forward(self) -> RaggedSparse:
        self._prepare()
        weight = self._ragged()
        if not torch.compiler.is_compiling():
            weight._follow(self._followers, is_transposed=False)
        return weight

    def set_pattern(self, mask: Sparse, *, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Stores the elements, or blocks, where the bool `mask` is true.

        What was stored keeps its value, gradient and state in `optimizer`. The rest gets zeros.
        """
        values, name = self.values, "sparse_ext::set_pattern"
        if _is_sharded(values):
            raise RuntimeError(f"{name}: expected a whole weight, got a sharded one")
        groups = [] if optimizer is None else optimizer.param_groups
        if groups and not any(each is values for group in groups for each in group["params"]):
            raise RuntimeError(f"{name}: expected an optimizer that holds this weight's values")
        state = {} if optimizer is None else optimizer.state.get(values, {})
        with torch.inference_mode(values.is_inference()), torch.no_grad():
            pattern, move = _repattern.change(self(), mask)
            indices, former_shape = self._indices_for(pattern), values.shape
            data, grad = move(values), None if values.grad is None else move(values.grad)
            state |= {key: move(each) for key, each in state.items() if isinstance(each, Tensor)}
            _set_data(values, data, grad)
            torch.autograd.graph.increment_version(values)  # An old graph has the old pattern.
        if values.shape != former_shape:
            _optimizers.note_resized(self, former_shape)
        self._set_pattern(self.layout, indices, values.device)
        self._update_followers()

    def extra_repr(self) -> str:
        return ", ".join(_display.description(self._as_held()) + ["compact=True"] * self.compact)

    def _held_indices(self) -> Indices:
        return self.compressed_indices, self.plain_indices

    def _as_held(self) -> RaggedSparse:
        """Its plain indices may be packed, which only the layer's operator takes."""
        return RaggedSparse._of((*self._held_indices(), self.values), self.shape, self.layout)

    def _ragged(self) -> RaggedSparse:
        held = self._as_held()
        if self.compact:
            held.plain_indices = _compact.unpacked(
                *self._held_indices(), len(held.values), held._format()
            )
        return held

    def _arguments(self) -> tuple[Any, ...]:
        """For the layer's operator. In eager mode it takes a fraction of the time of `self()`."""
        if not torch.compiler.is_compiling():
            (parameters, buffers), format = modules.tensors_of(self), self._checked_format
            is_checked = (
                buffers["format"] is format and tensors.version_of(format) == self._checked_version
            )
            if is_checked and "values" in parameters:
                indices = buffers["compressed_indices"], buffers["plain_indices"]
                layout = tensors.layout_number(self.layout)
                return *indices, parameters["values"], tuple(self.shape), layout
        self._prepare()
        return self._as_held()._arguments()

    def _prepare(self) -> None:
        tracing.let_sizes_vary(self, "values", *_INDICES, "shape")
        self._check_format()

    def _check_format(self) -> None:
        """functional_call and copies in place change the buffers without telling the module."""
        format = self.format
        is_own = format is self._checked_format
        if torch.compiler.is_compiling():
            if is_own or tracing.is_exporting():
                return
        elif is_own and tensors.version_of(format) == self._checked_version:
            return
        tensors.require_equal(
            format,
            self._header,
            f"SparseWeight: expected the state of a {self.layout} weight of this module's shape "
            "and format version; load_state_dict takes any layout",
        )

    def _indices_for(self, r: RaggedSparse) -> Indices:
        """Those of `r`, as this module would hold them."""
        indices = r.compressed_indices, r.plain_indices
        return _compact.packed(indices, r._format()) if self.compact else indices

    def _set_pattern(self, layout: torch.layout, indices: Indices, device: torch.device) -> None:
        """Copies the indices. What else holds the old ones keeps them."""
        self.layout = layout
        with torch.inference_mode(False):  # Only ordinary tensors have version counters.
            for name, index in zip(_INDICES, indices, strict=True):
                copy = index.to(device, copy=True, memory_format=torch.contiguous_format)
                self.register_buffer(name, copy)
        self._settle()

    def _take_pattern(self, source: "SparseWeight") -> None:
        is_alike = source.compact == self.compact
        indices = source._held_indices() if is_alike else self._indices_for(source._ragged())
        if not self._has_pattern(source, indices):
            self._set_pattern(source.layout, indices, self.plain_indices.device)
            self._update_followers()

    def _settle(self) -> None:
        """After any change of the buffers, which are all our own."""
        with torch.inference_mode(False):
            version = _stored.COMPACT if self.compact else _stored.PLAIN
            header = _stored.header(self.shape, self.layout, version)
            self._header = torch.tensor(header, device=self.plain_indices.device)
            self.register_buffer("format", self._header.clone())
        self._checked_format, self._checked_version = self.format, tensors.version_of(self.format)
        ops._own_pattern.default(self.compressed_indices, self.plain_indices)

    def _update_followers(self) -> None:
        """What holds the Parameter has its new data, and so needs the new pattern too."""
        for follower in list(self._followers.values()):
            if follower.values is self.values:
                weight = self._ragged()._transposed() if follower._is_transposed else self._ragged()
                follower._assign(weight._arguments()[:3], weight.shape, weight.layout)

    def _has_pattern(self, other: Any, indices: Indices) -> bool:
        """`other` has the layout and the values."""

        def is_same(own: Tensor, given: Tensor) -> bool:
            if own.is_meta or given.is_meta or own.dtype != given.dtype:
                return False
            return torch.equal(own, given.to(own.device))

        is_alike = (other.layout, other.values.shape) == (self.layout, self.values.shape)
        return is_alike and all(map(is_same, self._held_indices(), indices))

    def _convert(self, convert: Callable[[Tensor], Tensor], apply: Callable[..., Any]) -> None:
        def keeping_integers(tensor: Tensor) -> Tensor:
            is_mask = tensor.dtype == torch.bool
            if not is_mask and not any(tensor is getattr(self, name) for name in _BUFFERS):
                return convert(tensor)
            with torch.inference_mode(False):
                converted = convert(tensor)
                return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)

        apply(keeping_integers)
        self._settle()
        self._update_followers()

    def _checked(self, state: dict[str, Any], prefix: str, assign: bool) -> RaggedSparse | None:
        """What `state` holds for this module, if anything. Raises if it cannot be loaded."""
        stored = {key: state[prefix + key] for key in _stored.KEYS if prefix + key in state}
        if not stored:
            return None
        try:
            loaded, own = RaggedSparse(*_stored.arguments(stored, _stored.COMPACT)), self._as_held()
            if (loaded.shape, loaded.dense_dim) != (own.shape, own.dense_dim):
                raise RuntimeError(
                    f"expected the shape {list(own.shape)} and dense_dim {own.dense_dim}, "
                    f"got {loaded}"
                )
            if not assign or _is_sharded(self.values):
                check_loadable("values", loaded.values, self.values)
        except RuntimeError as error:
            raise RuntimeError(f"cannot load '{prefix}*' into a SparseWeight: {error}") from error
        return loaded

    def _load(
        self, state: dict[str, Any], prefix: str, assign: bool, load: Callable[[], bool]
    ) -> None:
        loaded = self._checked(state, prefix, assign)
        if loaded is None:
            load()
            return
        indices = self._indices_for(loaded)

        def load_values() -> bool:
            """torch would copy the state's indices, which may be in the other format version."""
            state.update({prefix + name: getattr(self, name) for name in _BUFFERS})
            return load()

        if not assign and self._has_pattern(loaded, indices):
            load_values()
            self._settle()
            return
        values, before = self.values, (self.layout, self._held_indices(), self.plain_indices.device)
        data, grad = values.data, values.grad
        # A new pattern comes with new memory for the values, so that views of the old stay whole.
        # Only where an engine has placed them in memory of its own do they stay there.
        is_placed = _is_sharded(values) or data.untyped_storage().nbytes() > data.nbytes
        has_new_data = not assign and not (is_placed and loaded.values.shape == data.shape)
        if has_new_data:
            with torch.inference_mode(values.is_inference()):
                _set_data(values, data.new_empty(loaded.values.shape))
            if values.shape != data.shape:
                _optimizers.note_resized(self, data.shape)
        elif loaded.values.shape != data.shape:  # torch compares shapes before it assigns.
            self.values = nn.Parameter(
                data.new_empty(()).expand(loaded.values.shape), values.requires_grad
            )
        self._set_pattern(loaded.layout, indices, self.plain_indices.device)
        if not load_values():
            if has_new_data:
                _set_data(values, data, grad)
            self.values = values
            self._set_pattern(*before)
        elif assign:
            self._set_pattern(loaded.layout, indices, loaded.device)
        else:
            self._settle()
        self._update_followers()

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key not in _UNSAVED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._followers = weakref.WeakValueDictionary()
        self.shape = torch.Size(map(int, self.shape))
        if not self.format.is_meta:
            self._checked({key: getattr(self, key) for key in _stored.KEYS}, "", assign=True)
        self._set_pattern(self.layout, self._held_indices(), self.plain_indices.device)


_optimizers.keep_out_of_averages(SparseWeight, _BUFFERS)
