"""Reshape, batch, multiply and train sparse tensors whose matrices differ in size."""

from . import (  # noqa: F401
    _arithmetic,
    _attention,
    _conversion,
    _diagonals,
    _fakes,
    _front,
    _indexing,
    _joining,
    _plan,
    _products,
    _reductions,
    _released,
    _scipy,
    _shapes,
    _softmax,
    nn,
)
from ._arithmetic import *  # noqa: F403
from ._attention import *  # noqa: F403
from ._conversion import *  # noqa: F403
from ._diagonals import *  # noqa: F403
from ._indexing import *  # noqa: F403
from ._joining import *  # noqa: F403
from ._library import build_info
from ._plan import *  # noqa: F403
from ._products import *  # noqa: F403
from ._ragged import RaggedSparse
from ._reductions import *  # noqa: F403
from ._scipy import *  # noqa: F403
from ._shapes import *  # noqa: F403
from ._softmax import *  # noqa: F403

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
