"""Softmax. Positions that are not stored take no part."""

import torch
from torch.nn import functional

from .._ragged.array import RaggedSparse, method
from .front import S, call


def softmax(s: S, dim: int = -1) -> S:
    """Softmax over the stored entries, padding included. A row of `-inf` gives zeros."""
    return call("softmax", s, dim)


@method("softmax", also=[torch.softmax, functional.softmax])
def _softmax_method(
    self: RaggedSparse, dim: int = -1, dtype: torch.dtype | None = None, _stacklevel: int = 0
) -> RaggedSparse:
    """Over the stored entries."""
    return softmax(self if dtype is None else self.to(dtype), dim)
