"""torch's own operators on torch's own sparse tensors."""

from typing_extensions import Self

from .._core.library import ops
from .._internals import registries


class TorchExtension:
    """What `extend_torch` returns. It is also a context manager."""

    __module__ = "torch_sparse_ext"

    def __init__(self) -> None:
        self._is_active = True
        registries.forget_dispatch(ops._extend_torch(True))

    def remove(self) -> None:
        """torch is as before once every handle has been removed. A second call does nothing."""
        if self._is_active:
            self._is_active = False
            registries.forget_dispatch(ops._extend_torch(False))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def extend_torch() -> TorchExtension:
    """Makes torch's operators take sparse tensors of every layout, batched or not, with gradients.

    It holds for the whole process until the handle's `remove()`, and calls nest. What torch could
    already do keeps its result. Call both while no other thread runs an operator.
    """
    return TorchExtension()
