"""What opens the files of earlier releases."""

from . import numpy_sizes, operators  # noqa: F401
