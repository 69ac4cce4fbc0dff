"""How the layers make their Parameters, load them and give them other data."""

import functools

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge, increment_version

from .._internals import modules
from .._ragged import loans
from ._steps import Step, copying


def parameter_of(tensor: Tensor) -> nn.Parameter:
    data = tensor.detach().clone(memory_format=torch.contiguous_format)
    return nn.Parameter(data, requires_grad=data.is_floating_point() or data.is_complex())


def parameter_like(old: Tensor, loaded: Tensor) -> nn.Parameter:
    """What a load with `assign=True` puts in the place of `old`."""
    if isinstance(loaded, nn.Parameter):
        return loaded.requires_grad_(old.requires_grad)  # type: ignore[return-value]
    return nn.Parameter(loaded, old.requires_grad)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def check_loadable(key: str, loaded: Tensor, into: Tensor) -> None:
    """Refuses what could not be copied, or would be copied to no effect."""
    if loaded.is_meta and not into.is_meta:
        raise RuntimeError(f"expected {key!r} to have data, got a meta tensor (pass assign=True)")
    if into.is_meta and not loaded.is_meta:
        raise RuntimeError(f"expected memory for {key!r}, got a meta layer (pass assign=True)")
    if is_sharded(loaded) != is_sharded(into):
        raise RuntimeError(
            f"expected {key!r} to be a {type(into.data).__name__}, got {type(loaded).__name__}"
        )
    if is_sharded(into) and loaded.shape != into.shape:
        raise RuntimeError(
            f"expected {key!r} to have the sharded shape {list(into.shape)}, got "
            f"{list(loaded.shape)}; load another NSE before sharding"
        )


def steps_to_set_data(values: Tensor, data: Tensor, grad: Tensor | None) -> list[Step]:
    """Gives the Parameter the values of another pattern. What was made of the old ones keeps them,
    and a gradient for them raises an error.
    """
    old, has_same_shape = values.data, data.shape == values.shape
    # Memory that an engine has laid out, as a shard or a part of a flat buffer, has to stay in use.
    is_placed = is_sharded(values) or old.untyped_storage().nbytes() > old.nbytes
    stays = is_placed and has_same_shape
    steps: list[Step] = []
    if loan := loans.loan_of(values):
        steps.append(loan.ending(is_overwritten=stays))
    # DDP reduces a gradient from a hook on its accumulator, which must then live on.
    may_be_reduced = torch.distributed.is_available() and torch.distributed.is_initialized()
    if (
        values.requires_grad
        and not values.is_inference()
        and not (may_be_reduced and has_same_shape)
    ):
        with torch.inference_mode(False):
            accumulator = get_gradient_edge(values).node
        steps += [
            functools.partial(accumulator.register_prehook, loans.refuse_old_gradient),
            functools.partial(setattr, values, "grad", None),
            functools.partial(modules.drop_accumulator, values),
        ]
    if stays:
        return [*steps, copying(values, data), functools.partial(setattr, values, "grad", grad)]
    swap = functools.partial(modules.set_data, values, data, grad)
    return [*steps, swap, functools.partial(increment_version, values)]
