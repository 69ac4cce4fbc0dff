"""Softmax. Positions that are not stored take no part."""

import torch
from torch.nn import functional

from .._core.arguments import takes_numpys_names
from .._ragged.array import RaggedSparse, method
from .front import S, call


@takes_numpys_names
def softmax(s: S, dim: int = -1) -> S:
    """Softmax over the stored entries. A row of `-inf` gives zeros."""
    return call("softmax", s, dim)


@method("softmax", also=[torch.softmax, functional.softmax])
@takes_numpys_names
def _softmax_method(
    self: RaggedSparse, dim: int = -1, dtype: torch.dtype | None = None, _stacklevel: int = 0
) -> RaggedSparse:
    """Over the stored entries."""
    return softmax(self if dtype is None else self.to(dtype), dim)


@method("log_softmax", also=[torch.log_softmax, torch.special.log_softmax, functional.log_softmax])
@takes_numpys_names
def _log_softmax(
    self: RaggedSparse, dim: int = -1, dtype: torch.dtype | None = None, _stacklevel: int = 0
) -> RaggedSparse:
    """Over the stored entries."""
    return call("log_softmax", self if dtype is None else self.to(dtype), dim)
