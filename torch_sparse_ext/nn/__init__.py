"""Modules with sparse weights, which optimizers, DDP, deepcopy and torch.compile all accept."""

from ._layers import Linear, SparseLinear
from ._models import densify, load_state_dict, sparsify
from ._weight import SparseWeight

__all__ = ["Linear", "SparseLinear", "SparseWeight", "densify", "load_state_dict", "sparsify"]
