"""The public functions, a file for each family. Each file also adds RaggedSparse's methods."""

from . import (  # noqa: F401
    diagonals,
    elementwise,
    in_place,
    indexing,
    joining,
    products,
    reductions,
    shapes,
    softmax,
)
