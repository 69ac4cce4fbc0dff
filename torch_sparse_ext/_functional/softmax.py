"""Softmax. Positions that are not stored take no part."""

from .front import S, call

__all__ = ["softmax"]


def softmax(s: S, dim: int = -1) -> S:
    """Softmax over the stored entries, padding included. A row of `-inf` gives zeros."""
    return call("softmax", s, dim)
