"""SparseWeight: a RaggedSparse as a module's state."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from . import _display, _optimizers, _private, _stored
from ._library import ops
from ._ragged import RaggedSparse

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
    # Autograd remembers a leaf's shape for as long as an old graph lives, unless its dtype changes.
    with torch.inference_mode(parameter.is_inference()):
        parameter.data = data.new_empty(
            0, dtype=torch.half if data.dtype != torch.half else torch.float
        )
        parameter.data = data
    parameter.grad = grad


class SparseWeight(_private.Module):
    """A trainable copy of a RaggedSparse: a `values` Parameter, and buffers for the pattern.

    Calling it gives the RaggedSparse. `load_state_dict` takes any pattern of the same shape.
    """

    __module__ = "torch_sparse_ext.nn"  # Saved files name the class.

    values: nn.Parameter
    compressed_indices: Tensor
    plain_indices: Tensor
    format: Tensor

    def __init__(self, r: RaggedSparse) -> None:
        super().__init__()
        if not isinstance(r, RaggedSparse):
            raise TypeError(f"SparseWeight: expected a RaggedSparse, got {type(r).__name__}")
        self.shape = r.shape
        self._followers = weakref.WeakValueDictionary[int, RaggedSparse]()
        self.values = parameter_of(r.values)
        self._set_pattern(r, r.device)

    def forward(self) -> RaggedSparse:
        _private.let_sizes_vary(self, "values", *_INDICES, "shape")
        self._check_format()
        weight = self._ragged()
        if not torch.compiler.is_compiling():
            weight._follow(self._followers, is_transposed=False)
        return weight

    def extra_repr(self) -> str:
        return ", ".join(_display.description(self._ragged()))

    def _ragged(self) -> RaggedSparse:
        arrays = self.compressed_indices, self.plain_indices, self.values
        return RaggedSparse._of(arrays, self.shape, self.layout)

    def _arguments(self) -> tuple[Any, ...]:
        """Those of `self()`, in a fraction of the time. For eager mode."""
        (parameters, buffers), format = _private.tensors_of(self), self._checked_format
        is_checked = (
            buffers["format"] is format and _private.version_of(format) == self._checked_version
        )
        if not is_checked or "values" not in parameters:
            return self()._arguments()
        arrays = buffers["compressed_indices"], buffers["plain_indices"], parameters["values"]
        return *arrays, tuple(self.shape), _private.layout_number(self.layout)

    def _check_format(self) -> None:
        """functional_call and copies in place change the buffers without telling the module."""
        format = self.format
        is_own = format is self._checked_format
        if torch.compiler.is_compiling():
            if is_own or _private.is_exporting():
                return
        elif is_own and _private.version_of(format) == self._checked_version:
            return
        _private.require_equal(
            format,
            self._header,
            f"SparseWeight: expected the state of a {self.layout} weight of this module's shape; "
            "load_state_dict takes any layout",
        )

    def _set_pattern(self, source: Any, device: torch.device) -> None:
        """Copies the layout and indices of `source`. What else holds the old ones keeps them."""
        self.layout: torch.layout = source.layout
        with torch.inference_mode(False):  # Only ordinary tensors have version counters.
            for name in _INDICES:
                index = getattr(source, name).to(
                    device, copy=True, memory_format=torch.contiguous_format
                )
                self.register_buffer(name, index)
        self._settle()

    def _take_pattern(self, source: "SparseWeight") -> None:
        if not self._has_pattern_of(source._ragged()):
            self._set_pattern(source, self.plain_indices.device)
            self._update_followers()

    def _settle(self) -> None:
        """After any change of the buffers, which are all our own."""
        with torch.inference_mode(False):
            header = _stored.header(self.shape, self.layout)
            self._header = torch.tensor(header, device=self.plain_indices.device)
            self.register_buffer("format", self._header.clone())
        self._checked_format, self._checked_version = self.format, _private.version_of(self.format)
        ops._own_pattern.default(self.compressed_indices, self.plain_indices)

    def _update_followers(self) -> None:
        """What holds the Parameter has its new data, and so needs the new pattern too."""
        for follower in list(self._followers.values()):
            if follower.values is self.values:
                weight = self._ragged()._transposed() if follower._is_transposed else self._ragged()
                follower._assign(weight._arguments()[:3], weight.shape, weight.layout)

    def _has_pattern_of(self, other: RaggedSparse) -> bool:
        def is_same(name: str) -> bool:
            own, given = getattr(self, name), getattr(other, name)
            if own.is_meta or given.is_meta or own.dtype != given.dtype:
                return False
            return torch.equal(own, given.to(own.device))

        is_alike = (other.layout, other.values.shape) == (self.layout, self.values.shape)
        return is_alike and all(map(is_same, _INDICES))

    def _convert(self, convert: Callable[[Tensor], Tensor], apply: Callable[..., Any]) -> None:
        def keeping_integers(tensor: Tensor) -> Tensor:
            if not any(tensor is getattr(self, name) for name in _BUFFERS):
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
            loaded, own = RaggedSparse(*_stored.arguments(stored)), self._ragged()
            if (loaded.shape, loaded.dense_dim) != (own.shape, own.dense_dim):
                raise RuntimeError(f"expected the shape of {own}, got {loaded}")
            if not assign or _is_sharded(self.values):
                check_loadable("values", loaded.values, self.values)
        except RuntimeError as error:
            raise RuntimeError(f"cannot load '{prefix}*' into a SparseWeight: {error}") from error
        return loaded

    def _load(
        self, state: dict[str, Any], prefix: str, assign: bool, load: Callable[[], bool]
    ) -> None:
        loaded = self._checked(state, prefix, assign)
        if loaded is None or (not assign and self._has_pattern_of(loaded)):
            load()
            self._settle()
            return
        values, before = self.values, self._ragged()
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
        self._set_pattern(loaded, self.plain_indices.device)
        if not load():
            if has_new_data:
                _set_data(values, data, grad)
            self.values = values
            self._set_pattern(before, before.plain_indices.device)
        elif assign:
            self._set_pattern(loaded, loaded.device)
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
        self._set_pattern(self, self.plain_indices.device)


_optimizers.keep_out_of_averages(SparseWeight, _BUFFERS)
