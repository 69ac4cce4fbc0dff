"""Reshape, batch, multiply and train sparse tensors whose matrices differ in size."""

from . import _conversion, _fakes, _products, _released, _scipy, _shapes, _softmax, _stacking, nn  # noqa: F401
from ._conversion import *  # noqa: F403
from ._library import build_info
from ._products import *  # noqa: F403
from ._ragged import RaggedSparse
from ._scipy import *  # noqa: F403
from ._shapes import *  # noqa: F403
from ._softmax import *  # noqa: F403
from ._stacking import *  # noqa: F403

__version__ = "0.1.0"

__all__ = ["RaggedSparse", "build_info", "nn"]
__all__ += _conversion.__all__
__all__ += _products.__all__
__all__ += _scipy.__all__
__all__ += _shapes.__all__
__all__ += _softmax.__all__
__all__ += _stacking.__all__
