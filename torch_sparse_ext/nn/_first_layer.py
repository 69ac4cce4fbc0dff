"""Other libraries are patched only once there is a sparse layer. docs/limits.md lists how."""

from collections.abc import Callable

_PENDING: list[Callable[[], None]] = []


def on_first_layer(patch: Callable[[], None]) -> None:
    """A decorator."""
    _PENDING.append(patch)


def apply_patches() -> None:
    while _PENDING:
        _PENDING[-1]()
        _PENDING.pop()
