"""The public functions, a file for each family. Each file also adds RaggedSparse's methods."""

from . import (  # noqa: F401
    conditions,
    contractions,
    diagonals,
    elementwise,
    in_place,
    indexing,
    joining,
    parts,
    products,
    reductions,
    shapes,
    softmax,
    statistics,
)
