"""torch's own samples for each of its operators: the dense answer, or our clear refusal."""

import json
import os
import subprocess
import sys
import warnings
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import torch_sparse_ext as tse
from calls import as_dense
from devices import ROOT
from oracle import BSR, CSC, CSR

pytest.importorskip("expecttest")
pytestmark = pytest.mark.integration

# These work on the stored entries, draw random numbers, or give vectors that are not unique.
OTHER_MEANING = {"softmax", "log_softmax", "masked_fill", "nn.functional.dropout", "pca_lowrank"}
RANDOM_FILLS = {"cauchy", "exponential", "geometric", "log_normal", "normal.in_place", "uniform"}


def is_matrix(x):
    return isinstance(x, torch.Tensor) and x.layout == torch.strided and x.dim() >= 2


def called(op, r, sample):
    """Some entries name a tensor's method, which a user would look up on `r`."""
    name = getattr(op.op, "__name__", op.name)
    is_method = name.startswith("__") or getattr(torch.Tensor, name, None) is op.op
    if op.full_name in RANDOM_FILLS:
        return getattr(r, f"{op.name}_")(*sample.args, **sample.kwargs)
    function = (
        getattr(r, {"__rdiv__": "__rtruediv__"}.get(name, name)) if is_method else partial(op, r)
    )
    return function(*sample.args, **sample.kwargs)


def verdict(op, sample, layout):
    """None if stock torch fails on the dense operand too."""
    x = sample.input.masked_fill(torch.rand(sample.input.shape) < 0.4, 0)
    try:
        expected = op(x.clone(), *sample.args, **sample.kwargs)
    except Exception:
        return None
    try:
        r = tse.to_ragged(x, layout, 1 if layout == BSR else None)
        actual = tree_map(as_dense, called(op, r, sample), is_leaf=is_ragged)
    except Exception as error:
        # torch.masked looks at the layout and refuses by itself, without asking its operand.
        is_ours = str(error).startswith("sparse_ext::") or op.name.startswith("masked.")
        return "refused" if is_ours else f"{type(error).__name__}: {error}"[:200]
    try:
        assert_close(actual, expected, equal_nan=True)
    except (AssertionError, TypeError) as error:
        return "right" if op.name in OTHER_MEANING else f"wrong: {error}"[:200]
    return "right"


def is_ragged(x):
    return isinstance(x, tse.RaggedSparse)


def verdicts_of_all():
    from torch.testing._internal.common_methods_invocations import op_db

    verdicts = {}
    for op in op_db:
        if torch.float64 not in op.supported_dtypes("cpu"):
            continue
        every = op.sample_inputs("cpu", torch.float64, set_seed=False)
        samples = [each for each in every if is_matrix(each.input)]
        for number, sample in enumerate(samples[:: max(len(samples) // 12, 1)]):
            layout = (CSR, CSC, BSR)[number % 3]
            verdicts.setdefault(verdict(op, sample, layout), set()).add(op.full_name)
    return {verdict: sorted(names) for verdict, names in verdicts.items() if verdict}


def test_the_dense_answer_or_a_clear_refusal():
    """In a process of its own, since the import of torch's tests changes torch's settings."""
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT / 'test/support'}"}
    verdicts = json.loads(subprocess.check_output([sys.executable, __file__], env=environment))
    right, refused = verdicts.pop("right"), verdicts.pop("refused")
    assert verdicts == {}
    assert len(right) > 120
    assert len(refused) > 100


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    print(json.dumps(verdicts_of_all()))
