"""All old or all new: a change first builds what it needs, and then takes steps that swap it in."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# It allocates nothing, and doing it again does no harm.
Step = Callable[[], object]


def commit(steps: Sequence[Step]) -> None:
    """Takes all the steps, even if Ctrl-C comes between them."""
    try:
        for step in steps:
            step()
    except BaseException:
        for step in steps:
            step()
        raise


def copying(target: Tensor, source: Tensor) -> Step:
    source = source.detach().to(target.device, target.dtype)
    if target.is_inference():
        return torch.inference_mode()(lambda: target.copy_(source))
    with torch.inference_mode(False):
        detached = target.detach()
    return lambda: detached.copy_(source)
