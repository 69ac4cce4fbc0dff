"""The public functions, a file for each family. Each file also adds RaggedSparse's methods."""

from . import diagonals, elementwise, indexing, joining, products, reductions, shapes, softmax  # noqa: F401
