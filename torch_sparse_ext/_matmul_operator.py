"""Makes `ragged @ dense` mean the same under torch.compile as outside it.

Dynamo sends `a @ b` to `__torch_function__`. Where `a` is no tensor it swaps the operands, and
looks up the reflected method in a table that lacks `@`, so it would compute `b @ a`.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def _complete_dynamos_table() -> bool:
    try:
        from torch._dynamo.variables.builtin import BUILTIN_TO_TENSOR_RFN_MAP as reflected
    except ImportError:
        return False
    reflected[operator.matmul] = reflected[operator.imatmul] = Tensor.__rmatmul__
    return True


_IS_COMPLETE = _complete_dynamos_table()


def operands(function: object, args: Sequence[Any]) -> Sequence[Any] | None:
    """(left, right) if `function` is a matrix product, and their order is certain."""
    if torch.compiler.is_dynamo_compiling() and not _IS_COMPLETE:
        return None
    if function is Tensor.__rmatmul__:
        return args[::-1]
    is_product = function in (torch.matmul, Tensor.matmul, Tensor.__matmul__, operator.matmul)
    return args if is_product else None
