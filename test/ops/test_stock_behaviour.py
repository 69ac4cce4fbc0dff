"""extend_torch() harms nothing: torch's own sparse samples give what they gave without it."""

import json
import os
import subprocess
import sys
import unittest
import warnings

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_sparse_ext as tse
from devices import ROOT
from oracle import BLOCKED, LAYOUTS

pytest.importorskip("expecttest")
pytestmark = pytest.mark.integration


def samples_of(op):
    """torch's sparse samples, and its strided matrices in the layouts that it says it takes."""
    for layout in LAYOUTS:
        if not op.supports_sparse_layout(layout):
            continue
        try:
            given = list(op.sample_inputs_sparse(layout, "cpu", torch.float64))
        except (NotImplementedError, unittest.SkipTest):
            given = []
        yield from ((each.input, each) for each in given[:: max(len(given) // 8, 1)])
        strided = list(op.sample_inputs("cpu", torch.float64, set_seed=False))
        for each in [each for each in strided if getattr(each.input, "ndim", 0) == 2][:4]:
            if each.input.layout == torch.strided:
                blocksize = (1, 1) if layout in BLOCKED else None
                x = each.input * (torch.rand(each.input.shape) < 0.6)
                for given in (x, torch.stack([x, 2 * x]))[: 1 if each.args else 2]:
                    yield given.to_sparse(layout=layout, blocksize=blocksize), each


def meaning_of(results):
    tensors = [each for each in tree_leaves(results) if isinstance(each, torch.Tensor)]
    return [(str(each.layout), each.detach().to_dense()) for each in tensors]


def outcome(op, s, sample, with_gradients):
    """None for an error."""

    def leaf(x):
        return x.detach().clone().requires_grad_(with_gradients and x.is_floating_point())

    try:
        s, arguments = tree_map_only(torch.Tensor, leaf, (s, sample.args))
        result = op(s, *arguments, **sample.kwargs)
        if not with_gradients:
            return meaning_of(result)
        result.backward(result.detach().clone())
        leaves = [x for x in (s, *arguments) if isinstance(x, torch.Tensor)]
        return meaning_of([result, *(x.grad for x in leaves)])
    except Exception:
        return None


def compare_all():
    from torch.testing._internal.common_methods_invocations import op_db

    cases = [
        (op, s, sample, with_gradients)
        for op in op_db
        if torch.float64 in op.supported_dtypes("cpu")
        and "rand" not in op.name
        and "empty" not in op.name
        for s, sample in samples_of(op)
        for with_gradients in (False, True)
    ]
    before = [outcome(*case) for case in cases]
    changed = set()
    with tse.extend_torch():
        for case, expected in zip(cases, before, strict=True):
            if expected is None:
                continue
            actual = outcome(*case)
            try:
                assert [layout for layout, _ in actual] == [layout for layout, _ in expected]
                assert_close(*([x for _, x in each] for each in (actual, expected)), equal_nan=True)
            except (AssertionError, TypeError) as error:
                changed.add(f"{case[0].full_name} {case[1].layout} {case[3]}: {error}"[:160])
    return {"compared": sum(each is not None for each in before), "changed": sorted(changed)}


def test_values_layouts_and_gradients_stay():
    """In a process of its own, since the import of torch's tests changes torch's settings."""
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT / 'test/support'}"}
    report = json.loads(subprocess.check_output([sys.executable, __file__], env=environment))
    assert report["changed"] == []
    assert report["compared"] > 600


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    print(json.dumps(compare_all()))
