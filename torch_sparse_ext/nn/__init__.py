"""Modules with sparse weights, which optimizers, DDP, deepcopy and torch.compile all accept."""

from . import _transformers  # noqa: F401
from ._layers import Linear, SparseLinear
from ._loading import load_state_dict
from ._models import densify, sparsify
from ._summary import summary
from ._weight import SparseWeight

__all__ = [
    "Linear",
    "SparseLinear",
    "SparseWeight",
    "densify",
    "load_state_dict",
    "sparsify",
    "summary",
]
