"""Reshape, batch, multiply and train sparse tensors whose matrices differ in size."""

from . import nn
from ._core import fakes as _fakes  # noqa: F401
from ._core.library import build_info
from ._functional import arithmetic as _arithmetic
from ._functional import attention as _attention
from ._functional import conversion as _conversion
from ._functional import diagonals as _diagonals
from ._functional import front as _front  # noqa: F401
from ._functional import indexing as _indexing
from ._functional import joining as _joining
from ._functional import products as _products
from ._functional import reductions as _reductions
from ._functional import scipy as _scipy
from ._functional import shapes as _shapes
from ._functional import softmax as _softmax
from ._functional import triplets as _plan
from ._functional.arithmetic import *  # noqa: F403
from ._functional.attention import *  # noqa: F403
from ._functional.conversion import *  # noqa: F403
from ._functional.diagonals import *  # noqa: F403
from ._functional.indexing import *  # noqa: F403
from ._functional.joining import *  # noqa: F403
from ._functional.products import *  # noqa: F403
from ._functional.reductions import *  # noqa: F403
from ._functional.scipy import *  # noqa: F403
from ._functional.shapes import *  # noqa: F403
from ._functional.softmax import *  # noqa: F403
from ._functional.triplets import *  # noqa: F403
from ._migrations import operators as _released  # noqa: F401
from ._ragged.array import RaggedSparse

__version__ = "0.2.0"

__all__ = ["RaggedSparse", "build_info", "nn"]
__all__ += _arithmetic.__all__
__all__ += _attention.__all__
__all__ += _conversion.__all__
__all__ += _diagonals.__all__
__all__ += _indexing.__all__
__all__ += _joining.__all__
__all__ += _plan.__all__
__all__ += _products.__all__
__all__ += [name for name in _reductions.__all__ if name != "sum"]  # `import *` keeps Python's.
__all__ += _scipy.__all__
__all__ += _shapes.__all__
__all__ += _softmax.__all__
