"""A table of a model's weights."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import _counterparts, _selection
from ._places import Places
from ._weight import SparseWeight


class Table(str):
    """Text that the interpreter shows as it is."""

    def __repr__(self) -> str:
        return str(self)


class _Row(NamedTuple):
    name: str
    shape: tuple[int, ...]
    size: int
    zeros: int | None  # None if the data are not at hand.
    nbytes: int
    storage: str


def _bytes(*arrays: Tensor) -> int:
    return sum(array.numel() * array.element_size() for array in arrays)


def _sparse_row(name: str, weight: SparseWeight) -> _Row:
    blocksize = weight._as_held().blocksize
    words = [str(weight.layout).removeprefix("torch.")]
    words += [f"{blocksize[0]} x {blocksize[1]}"] if blocksize else []
    storage = " ".join(words) + ", compact" * weight.compact
    zeros, nbytes = weight.numel() - weight.values.numel(), _bytes(weight.values, *weight.buffers())
    return _Row(name, tuple(weight.shape), weight.numel(), zeros, nbytes, storage)


def _dense_row(name: str, weight: Tensor, nbytes: int, why: str) -> _Row:
    is_at_hand = _selection.is_in_memory(weight) and weight.layout == torch.strided
    zeros = weight.numel() - int(weight.count_nonzero()) if is_at_hand else None
    return _Row(name, tuple(weight.shape), weight.numel(), zeros, nbytes, f"dense: {why}")


def _layer_row(name: str, dense: nn.Module, is_tied: bool) -> _Row:
    why = _selection.TIED if is_tied else _selection.obstacle(dense)
    why = (
        why or _selection.LEFT_BY_ARGUMENTS.get(dense) or _selection.nothing_to_gain(dense, (1, 1))
    )
    arrays = [each for key, each in dense.state_dict().items() if "bias" not in key]
    weight = _counterparts.weight_and_mask(dense)[0]
    return _dense_row(name, weight, _bytes(*arrays), f"it has {why or 'not been through sparsify'}")


def _rows(model: nn.Module) -> Iterator[_Row]:
    tied, seen = _selection.tied_layers(model), set[int]()
    for path, module in model.named_modules():
        own: dict[str, Any] = dict(module.named_parameters(prefix=path, recurse=False))
        if any(map(nn.parameter.is_lazy, own.values())):
            continue
        if isinstance(module, SparseWeight):
            yield _sparse_row(path, module)
        elif _counterparts.is_dense_layer(module):
            row = _layer_row(f"{path}.weight".lstrip("."), module, path in tied)
            weights = {id(each) for each in _counterparts.weight_parameters(module)}
            yield row._replace(nbytes=0) if weights <= seen else row
            seen |= weights
        else:
            for name, weight in own.items():
                if weight.dim() >= 2 and id(weight) not in seen:
                    seen.add(id(weight))
                    yield _dense_row(name, weight, _bytes(weight), "it is not a linear layer's")


def _cells(row: _Row) -> list[str]:
    sparsity = "?" if row.zeros is None else f"{row.zeros / max(row.size, 1):.1%}"
    return [row.name, " x ".join(map(str, row.shape)), sparsity, f"{row.nbytes:,}", row.storage]


@torch.no_grad()
def summary(model: nn.Module) -> str:
    """A line for each weight of two or more dimensions: its sparsity, its bytes, and its layout or
    why it is dense. The bytes of a tied weight count once.
    """
    rows = list(_rows(Places("summary", model).model))
    counted = [row for row in rows if row.zeros is not None and row.nbytes]
    size, zeros = sum(row.size for row in counted), sum(row.zeros or 0 for row in counted)
    total = _Row("total", (), size, zeros, sum(row.nbytes for row in rows), "")
    lines = [["weight", "shape", "sparsity", "bytes", "storage"], *map(_cells, [*rows, total])]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return Table(
        "\n".join(
            "  ".join(map("{:{}{}}".format, line, "<<>><", widths)).rstrip() for line in lines
        )
    )
