"""A tensor's attributes, for what has `values` and a `shape`."""

from typing import Any

import torch

from .._core.arguments import wrapped_dim


class Attributes:
    values: Any
    shape: torch.Size

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def is_cuda(self) -> bool:
        return self.values.is_cuda

    @property
    def is_meta(self) -> bool:
        return self.values.is_meta

    @property
    def requires_grad(self) -> bool:
        return self.values.requires_grad

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.values.requires_grad_(requires_grad)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[wrapped_dim("size", dim, self.ndim)]

    def numel(self) -> int:
        return self.shape.numel()

    def is_floating_point(self) -> bool:
        return self.values.is_floating_point()

    def is_complex(self) -> bool:
        return self.values.is_complex()
