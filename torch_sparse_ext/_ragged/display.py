"""How a RaggedSparse prints."""

import math
from typing import Any

import torch
from torch import Tensor

from .._core.formats import COLUMN_MAJOR
from .._internals import tensors

_MOST_ENTRIES = 4
_MOST_MATRICES = 32


def description(r: Any) -> list[str]:
    fields = [f"shape={tuple(r.shape)}", f"layout={r.layout}"]
    if r.blocksize:
        fields.append(f"blocksize={r.blocksize}")
    if r.dense_dim:
        fields.append(f"dense_dim={r.dense_dim}")
    nse = r.nse
    if type(nse) is Tensor and not nse.is_meta and nse.numel() <= _MOST_MATRICES:
        fields.append(f"nse={nse.tolist()}")
    else:
        fields.append(f"total_nse={r.values.shape[0]}")
    fields.append(f"dtype={r.dtype}")
    if r.device.type != "cpu":
        fields.append(f"device='{r.device}'")
    if r.requires_grad:
        fields.append("requires_grad=True")
    return fields


def first_entries(r: Any) -> list[str]:
    """The first stored elements, each with its coordinates. Nothing if there are no data."""
    if not all(tensors.has_data(array) for array in r._arguments()[:3]) or 0 in r.shape:
        return []
    format, values = r._format(), r.values.detach()
    size = math.prod(format.entry_shape)
    entries = torch.arange(min(len(values), _MOST_ENTRIES), device=r.device)
    lines = (r.compressed_indices[1:] <= entries[:, None]).sum(1).tolist()
    plain = r.plain_indices[: len(lines)].tolist()
    shown = []
    for entry, offset in (divmod(i, size) for i in range(min(values.numel(), _MOST_ENTRIES))):
        within = _unraveled(offset, format.entry_shape)
        value = values[(entry, *within)].item()
        *batch, line = _unraveled(lines[entry], (*format.batch_shape, format.lines))
        place = [plain[entry], line] if r.layout in COLUMN_MAJOR else [line, plain[entry]]
        for axis, side in enumerate(r.blocksize or ()):
            place[axis] = place[axis] * side + within[axis]
        dense = within[len(within) - r.dense_dim :]
        text = f"{value:.4g}" if isinstance(value, (float, complex)) else str(value)
        shown.append(f"{(*batch, *place, *dense)}: {text}")
    more = ["..."] if values.numel() > len(shown) else []
    return ["entries={" + ", ".join(shown + more) + "}"]


def _unraveled(position: int, shape: tuple[int, ...]) -> list[int]:
    return [position // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape)]
