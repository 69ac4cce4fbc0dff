"""Lets `weights_only=True` read NumPy's integer scalars, which release 0.1 left in shapes."""

import sys
from typing import Any

import torch

numpy: Any = sys.modules.get("numpy")  # torch imports it if it is there.
if numpy is not None:
    scalar = numpy.int64(0).__reduce__()[0]
    names = [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    dtypes = {type(numpy.dtype(code)) for code in numpy.typecodes["AllInteger"]}
    torch.serialization.add_safe_globals([*names, numpy.dtype, *dtypes])
