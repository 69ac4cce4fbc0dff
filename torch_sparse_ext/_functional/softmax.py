"""Softmax. Positions that are not stored take no part."""

from typing import Any, NoReturn

import torch
from torch.nn import functional

from .._core.arguments import takes_numpys_names
from .._core.errors import refuse
from .._ragged.array import RaggedSparse, method
from .._ragged.methods import implements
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


@implements(torch.log_softmax, torch.special.log_softmax, functional.log_softmax)
def _log_softmax(*arguments: Any, **options: Any) -> NoReturn:
    refuse("log_softmax", "`p = r.softmax(dim)`, then `p.with_values(p.values.log())`")
