"""The insides of `torch.optim`."""

import functools
from collections.abc import Callable
from typing import Any

from torch.optim import LBFGS, Optimizer


def watch_optimizers(notice: Callable[[Optimizer], None]) -> None:
    """Calls `notice` whenever an optimizer gets parameters or state. torch has a hook for every
    optimizer's steps, but none for these.
    """

    def noticing(method: Any) -> Any:
        @functools.wraps(method)
        def run_and_notice(optimizer: Optimizer, *arguments: Any, **options: Any) -> None:
            method(optimizer, *arguments, **options)
            notice(optimizer)

        return run_and_notice

    for name in ("add_param_group", "__setstate__"):
        setattr(Optimizer, name, noticing(getattr(Optimizer, name)))


def forget_sizes(optimizer: Optimizer) -> None:
    """LBFGS counts its parameters' elements only once."""
    if isinstance(optimizer, LBFGS):
        optimizer._numel_cache = None
