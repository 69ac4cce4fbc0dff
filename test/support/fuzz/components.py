"""The component operators on damaged copies of real calls.

The two sets of kernels must agree. The emulated ones start from poisoned memory, so a result that
is not wholly written shows too.
"""

import contextlib

import torch
from torch.utils import _pytree as pytree

import oracle
import torch_sparse_ext as tse
from calls import ComponentCalls, as_leaf

from . import inputs, layers, makers
from .outcomes import REFUSALS, attempt

FOR_THE_CPU_ONLY = {"sparse_ext::_select_places"}


def calls_of_a_layer(rng):
    with ComponentCalls() as record:
        layer, x, offs = layers.random_call(rng)
        layer(x, offs).sum().backward()
    return record.calls[-6:]


def real_calls(rng):
    case = inputs.random_case(rng).but(dtype=rng.choice([torch.float32, torch.float64]))
    s, leaf = as_leaf(case.build())
    function, _, *others = rng.choice(makers.MAKERS)(rng, case)
    others = [each.requires_grad_(each.is_floating_point()) for each in others]
    with ComponentCalls() as record, contextlib.suppress(*REFUSALS):
        result = function(s, *others)
        loss = (result if result.layout == torch.strided else tse.to_dense(result)).square().sum()
        loss.backward(retain_graph=True)
        (grad,) = torch.autograd.grad(loss, leaf, create_graph=True)
        (grad if grad.layout == torch.strided else tse.to_dense(grad)).sum().backward()
    return rng.sample(record.calls, min(len(record.calls), 6))


def reads_packed(operator, arguments):
    """A GPU checks only the bounds of such indices, and adds up entries that are out of order."""
    return operator.name() == "sparse_ext::_multiply" and arguments[1][1].dtype == torch.uint8


def run_round(rng):
    for operator, sound in (calls_of_a_layer if rng.random() < 0.15 else real_calls)(rng):
        arguments = list(pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, sound))
        for _ in range(rng.choice([1, 1, 2])):
            place = rng.randrange(len(arguments))
            arguments[place] = inputs.damaged(rng, arguments[place])
        if any(torch.is_tensor(leaf) and leaf.is_meta for leaf in pytree.tree_leaves(arguments)):
            continue  # One meta tensor sends a call to the fake.
        other = "cpu" if operator.name() in FOR_THE_CPU_ONLY else "emulated"
        outcomes = [attempt(device, operator, *arguments) for device in ("cpu", other)]
        (answered, on_cpu), (also_answered, emulated) = outcomes
        assert answered == also_answered or (also_answered and reads_packed(operator, arguments)), (
            f"only one device refuses {operator}{arguments}"
        )
        if on_cpu is not None:
            results = (pytree.tree_map(oracle.wide, result) for result in (on_cpu, emulated))
            torch.testing.assert_close(
                *results, rtol=1e-4, atol=1e-3, equal_nan=True, msg=f"{operator}{arguments}"
            )
        yield from [(operator.name().removeprefix("sparse_ext::"), answered)] * 2
