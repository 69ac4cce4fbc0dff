"""SparseWeight: a RaggedSparse as a module's state."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core import packing, stored
from .._core.library import ops
from .._functional.conversion import ragged_from
from .._internals import modules, tensors, tracing
from .._ragged import display, loans
from .._ragged.array import RaggedSparse, Sparse
from . import _averages, _optimizers, _repattern
from ._fingerprints import Fingerprint, fingerprint
from ._first_layer import apply_patches, on_first_layer
from ._like_a_tensor import LikeATensor
from ._parameters import check_loadable, is_sharded, parameter_like, parameter_of, steps_to_set_data
from ._steps import Step, commit, copying

Indices = tuple[Tensor, Tensor]

_INDICES = ("compressed_indices", "plain_indices")
_BUFFERS = (*_INDICES, "format")


class _Settled(NamedTuple):
    """The buffers as the module last set them. Others can swap or change them without telling."""

    header: Tensor  # What `format` has to hold.
    format: Tensor
    format_version: int | None
    plain: Tensor
    plain_address: int

    def holds(self, format: Tensor, plain: Tensor) -> bool:
        return (
            format is self.format
            and tensors.version_of(format) == self.format_version
            and (plain is not self.plain or tensors.address_of(plain) == self.plain_address)
        )


class SparseWeight(modules.Module, LikeATensor):  # type: ignore[misc]
    """A trainable copy of a RaggedSparse: a `values` Parameter, and buffers for the pattern.

    Calling it gives a RaggedSparse that shares the values until the pattern changes, and then keeps
    the old ones. `load_state_dict` takes any pattern of the same shape. A `compact` one holds its
    plain indices as a bitmap or as short ones; a call unpacks them.
    """

    __module__ = "torch_sparse_ext.nn"  # Saved files name the class.

    layout: torch.layout
    values: nn.Parameter
    compressed_indices: Tensor
    plain_indices: Tensor
    format: Tensor
    compact = False
    _settled: _Settled
    _may_be_rounded = True  # As for a RaggedSparse. Release 0.2 saved no such attribute.
    _is_in_a_layer = False  # If so, `to` and the like act as a tensor's, and not as a module's.

    def __init__(self, r: RaggedSparse, *, compact: bool = False) -> None:
        super().__init__()
        if not isinstance(r, RaggedSparse):
            raise TypeError(f"SparseWeight: expected a RaggedSparse, got {type(r).__name__}")
        self.shape, self.compact = r.shape, compact
        self._may_be_rounded = r._may_be_rounded
        self.values = parameter_of(r.values)
        self._start(r.layout, self._indices_for(r), r.device)

    def _start(self, layout: torch.layout, indices: Indices, device: torch.device) -> None:
        apply_patches()
        _optimizers.watch(self)
        commit(self._steps_to_hold(layout, _copies(indices, device)))

    def forward(self) -> RaggedSparse:
        self._check_buffers()
        return self._ragged(None if torch.compiler.is_compiling() else loans.lend(self.values))

    def set_pattern(self, mask: Sparse, *, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Stores the elements, or blocks, where the bool `mask` is true.

        What was stored keeps its value, its gradient, its state in every optimizer and its average
        in every AveragedModel. New entries start at zero. An `optimizer` must hold the weight.
        """
        if optimizer is not None and not _optimizers.holds(optimizer, self.values):
            raise RuntimeError(
                "sparse_ext::set_pattern: expected an optimizer that holds this weight's values"
            )
        steps = self._steps_to_mask(self._ragged(), mask, optimizer)
        for average in _averages.averages_of(self):
            steps += average._steps_to_mask(average._ragged(), mask.to(average.device))
        commit(steps)

    @property
    def grad(self) -> RaggedSparse | None:
        return None if self.values.grad is None else self._ragged().grad

    @grad.setter
    def grad(self, grad: Sparse | None) -> None:
        self.values.grad = None if grad is None else self._read("grad", grad, is_whole=True)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("data", "grad"):  # A module would register a Parameter or a module instead.
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return ", ".join(display.description(self._as_held()) + ["compact=True"] * self.compact)

    # ---- Reading the state.

    def _parameter(self) -> Tensor | None:
        return modules.tables_of(self)[0].get("values")

    def _held_indices(self) -> Indices:
        return self.compressed_indices, self.plain_indices

    def _own_indices(self) -> Indices:
        """Those that are held, or copies if someone else put them there."""
        held = self._held_indices()
        return held if held[1] is self._settled.plain else _copies(held, held[1].device)

    def _as_held(self) -> RaggedSparse:
        """Its plain indices may be packed, which only the layer's operator takes."""
        return RaggedSparse._of((*self._held_indices(), self.values), self.shape, self.layout)

    def _ragged(self, loan: loans.Loan | None = None) -> RaggedSparse:
        r = RaggedSparse._of((*self._held_indices(), self.values), self.shape, self.layout, loan)
        if self._may_be_rounded and r.dtype == torch.bool:
            r._may_be_rounded = True
        if self.compact:
            r.compressed_indices, r.plain_indices = packing.unpacked(
                self._held_indices(), len(r.values), r._format()
            )
        return r

    def _operands(self) -> tuple[Any, ...]:
        """Like `self()._arguments()`, but quicker, and packed indices stay so."""
        if not modules.runs_only_forward(self, SparseWeight):
            return self()._arguments()
        parameters, buffers, _ = modules.tables_of(self)
        if torch.compiler.is_compiling() or "values" not in parameters:
            self._check_buffers()
            return self._as_held()._arguments()
        settled, plain = self._settled, buffers["plain_indices"]
        if not settled.holds(buffers["format"], plain):
            self._check_buffers()
            plain = buffers["plain_indices"]
        layout = tensors.layout_number(self.layout)
        return buffers["compressed_indices"], plain, parameters["values"], tuple(self.shape), layout

    def _check_buffers(self) -> None:
        settled = self._settled
        if torch.compiler.is_compiling():
            tracing.let_sizes_vary(self, "values", *_INDICES, "shape")
            if self.format is not settled.format and not tracing.is_exporting():
                self._check_format()
            return
        buffers = modules.tables_of(self)[1]
        format, plain = buffers["format"], buffers["plain_indices"]
        if settled.holds(format, plain):
            return
        self._check_format()
        if plain is settled.plain and tensors.address_of(plain) != settled.plain_address:
            # Moved through `.data`, as by FSDP. Operators would not trust the new memory.
            commit(self._steps_to_hold(self.layout, _copies(self._held_indices(), plain.device)))

    def _check_format(self) -> None:
        tensors.require_equal(
            self.format,
            self._settled.header,
            f"SparseWeight: expected the state of a {self.layout} weight of this module's shape "
            "and format version; load_state_dict takes any layout",
        )

    def _indices_for(self, r: RaggedSparse) -> Indices:
        """Those of `r`, as this module would hold them."""
        indices = r.compressed_indices, r.plain_indices
        return packing.packed(indices, r._format()) if self.compact else indices

    def _has_pattern(self, other: Any, indices: Indices) -> bool:
        """`other` gives the layout and the shape of the values."""

        def is_same(own: Tensor, given: Tensor) -> bool:
            return not (own.is_meta or given.is_meta) and torch.equal(own, given.to(own.device))

        is_alike = (other.layout, other.values.shape) == (self.layout, self.values.shape)
        return is_alike and all(map(is_same, self._held_indices(), indices))

    def _fingerprint(self) -> Fingerprint:
        return fingerprint(self.compact, self.layout, self._held_indices())

    def _matches(self, other: Fingerprint) -> bool:
        if not other or other[0] == self.compact:
            return other == self._fingerprint()
        r = self._ragged()
        indices = r.compressed_indices, r.plain_indices
        held = packing.packed(indices, r._format()) if other[0] else indices
        return other == fingerprint(bool(other[0]), self.layout, held)

    # ---- Changing it. Each of these builds all that is needed, and changes nothing yet.

    def _steps_to_hold(self, layout: torch.layout, indices: Indices) -> list[Step]:
        """`indices`, which are the module's alone, become its buffers."""
        with torch.inference_mode(False):  # Only ordinary tensors have version counters.
            version = stored.COMPACT if self.compact else stored.PLAIN
            header = torch.tensor(
                stored.header(self.shape, layout, version), device=indices[1].device
            )
            format = header.clone()
        ops._own_pattern.default(*indices)
        address = tensors.address_of(indices[1]) if tensors.has_data(indices[1]) else 0
        settled = _Settled(header, format, tensors.version_of(format), indices[1], address)
        buffers = dict(zip(_BUFFERS, (*indices, format), strict=True))
        return [
            functools.partial(modules.tables_of(self)[1].update, buffers),
            functools.partial(vars(self).update, layout=layout, _settled=settled),
        ]

    def _replace_pattern(
        self, layout: torch.layout, indices: Indices, data: Tensor, grad: Tensor | None = None
    ) -> list[Step]:
        """The one way in which the `values` Parameter comes to stand for another pattern."""
        held = _copies(indices, self.plain_indices.device)
        return steps_to_set_data(self.values, data, grad) + self._steps_to_hold(layout, held)

    def _steps_to_mask(
        self, old: RaggedSparse, mask: Sparse, optimizer: torch.optim.Optimizer | None = None
    ) -> list[Step]:
        """`old` is this weight, in the layout that it is to have."""
        values = self.values
        if is_sharded(values) or values is not self._parameter():
            raise RuntimeError(
                "sparse_ext::set_pattern: expected a whole weight, got a sharded one, or one that "
                "is computed from other parameters"
            )
        with torch.inference_mode(values.is_inference()), torch.no_grad():
            pattern, move = _repattern.change(old, mask)
            grad = None if old.values is not values or values.grad is None else move(values.grad, 0)
            steps = _optimizers.steps_to_move(self, values, move, optimizer)
            data = move(old.values, 0)
        return steps + self._replace_pattern(old.layout, self._indices_for(pattern), data, grad)

    def _steps_to_follow(self, source: "SparseWeight") -> list[Step]:
        """To the pattern and layout of `source`. Each value stays at its position."""
        is_alike = source.compact == self.compact
        indices = source._held_indices() if is_alike else self._indices_for(source._ragged())
        if self._has_pattern(source, indices):
            return []
        new = source._ragged()
        old = ragged_from("AveragedModel", self._ragged().detach(), new.layout, new.blocksize)
        return self._steps_to_mask(old, _repattern.pattern_of(new).to(self.device))

    def _steps_to_load(self, state: dict[str, Any], prefix: str, assign: bool) -> list[Step]:
        """For what `state` holds for this module, if anything. Raises if that cannot be loaded."""
        given = {key: state[prefix + key] for key in stored.KEYS if prefix + key in state}
        if not given or given.get("format") is modules.LOADED:
            return []
        loaded, values = self._checked(given, prefix, assign), self.values
        indices = self._indices_for(loaded)
        state.update({prefix + key: modules.LOADED for key in given})
        if assign:
            parameters = {"values": parameter_like(values, loaded.values)}
            steps = self._steps_to_hold(loaded.layout, _copies(indices, loaded.device))
            return [*steps, functools.partial(modules.tables_of(self)[0].update, parameters)]
        if self._has_pattern(loaded, indices):
            steps = self._steps_to_hold(self.layout, self._own_indices())
            return [*steps, copying(values, loaded.values)]
        with torch.inference_mode(values.is_inference()):
            data = loaded.values.detach().to(
                values.device, values.dtype, copy=True, memory_format=torch.contiguous_format
            )
        doubts = _optimizers.steps_to_doubt(self, values)
        return doubts + self._replace_pattern(loaded.layout, indices, data)

    def _checked(self, given: dict[str, Any], prefix: str, assign: bool) -> RaggedSparse:
        try:
            loaded, own = RaggedSparse(*stored.arguments(given, stored.COMPACT)), self._as_held()
            loaded = own._as_own_mask(loaded)
            if (loaded.shape, loaded.dense_dim) != (own.shape, own.dense_dim):
                raise RuntimeError(
                    f"expected the shape {list(own.shape)} and dense_dim {own.dense_dim}, "
                    f"got {loaded}"
                )
            if not assign or is_sharded(self.values):
                check_loadable("values", loaded.values, self.values)
        except RuntimeError as error:
            raise RuntimeError(f"cannot load '{prefix}*' into a SparseWeight: {error}") from error
        return loaded

    # ---- What torch does to any module.

    def _load(self, state: dict[str, Any], prefix: str, assign: bool) -> None:
        commit(self._steps_to_load(state, prefix, assign))

    def _convert(self, convert: Callable[[Tensor], Tensor], apply: Callable[..., Any]) -> None:
        def keeping_integers(tensor: Tensor) -> Tensor:
            with torch.inference_mode(False):
                converted = convert(tensor)
                return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)

        def convert_values(tensor: Tensor) -> Tensor:
            if any(tensor is buffer for buffer in self.buffers(recurse=False)):
                return tensor
            return keeping_integers(tensor) if tensor.dtype == torch.bool else convert(tensor)

        compressed, plain = self._own_indices()
        indices = keeping_integers(compressed), keeping_integers(plain)
        steps = self._steps_to_hold(self.layout, indices)
        if indices[1] is not self.plain_indices and (loan := loans.loan_of(self._parameter())):
            steps.append(loan.ending())
        apply(convert_values)
        commit(steps)

    def __getstate__(self) -> dict[str, Any]:
        unsaved = ("_settled", "_is_in_a_layer")
        return {key: value for key, value in super().__getstate__().items() if key not in unsaved}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.shape = torch.Size(map(int, self.shape))
        if not self.format.is_meta:
            self._checked({key: getattr(self, key) for key in stored.KEYS}, "", assign=True)
        self._start(self.layout, self._held_indices(), self.plain_indices.device)


def _copies(indices: Indices, device: torch.device) -> Indices:
    """Whatever holds the originals keeps them."""
    with torch.inference_mode(False):
        compressed, plain = (
            index.to(device, copy=True, memory_format=torch.contiguous_format) for index in indices
        )
    return compressed, plain


def _cast_as_a_tensor_in_a_layer(name: str) -> Callable[..., Any]:
    def cast(self: SparseWeight, *arguments: Any, **options: Any) -> Any:
        if not self._is_in_a_layer:
            return getattr(nn.Module, name)(self, *arguments, **options)
        return getattr(self(), "to" if name == "type" else name)(*arguments, **options)

    return cast


for _name in ("bfloat16", "cpu", "cuda", "double", "float", "half", "to", "type"):
    setattr(SparseWeight, _name, _cast_as_a_tensor_in_a_layer(_name))

on_first_layer(lambda: _averages.patch_averaged_model(SparseWeight))
