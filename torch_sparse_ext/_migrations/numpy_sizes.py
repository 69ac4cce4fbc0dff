"""Lets `weights_only=True` read NumPy's integer scalars, which release 0.1 left in shapes."""

import sys
from typing import Any

import torch

numpy: Any = sys.modules.get("numpy")  # torch imports it if it is there.
if numpy is not None:
    scalar = numpy.int64(0).__reduce__()[0]
    names = [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    dtypes = {type(numpy.dtype(code)) for code in numpy.typecodes["AllInteger"]}
    # As pairs, which outlast another library's `with safe_globals([numpy.dtype])`.
    names += [(kind, f"{kind.__module__}.{kind.__name__}") for kind in (numpy.dtype, *dtypes)]
    torch.serialization.add_safe_globals([*names])
