"""What the library relies on in torch's internals, which private_*.cpp and _internals/ hold.

The rest is tested where it is used: derivatives, wrappers and vmap in test_transforms.py,
attachments, version counters and seals in test_ownership.py and test_changed_indices.py,
a gradient's receiver in test_gradients.py, the sizes of modules in test_compile.py,
and their loading in test_saving.py.
"""

import ast
import re
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import torch_sparse_ext as tse
from devices import ROOT
from layers import sparse_layer
from oracle import CSR
from torch_sparse_ext._internals import tensors

CXX_INTERNALS = (
    r"unsafe[A-Z_]|torch/csrc/|functorch|\b(at|c10)::(detail|impl|native|autocast)::|autocast_mode"
    r"|(Tensor|Storage)(Impl|Hooks)|_fw_|at::_\w|[.>]_[a-z]\w*\("
)


def test_three_files_hold_those_of_cxx():
    files = (ROOT / "csrc").rglob("*.[ch]*")
    users = {path.stem for path in files if re.search(CXX_INTERNALS, path.read_text())}
    assert users == {"private_api", "private_autograd", "private_dispatch"}


def private_names_of_torch():
    """Of the objects that the package handles. A list of names would miss the next one."""
    lbfgs = torch.optim.LBFGS([torch.ones(1)])
    homes = (torch, torch.Tensor, torch.nn.Module(), torch.nn.init, torch.optim.Optimizer, lbfgs)
    return {name for home in homes for name in dir(home) if re.fullmatch(r"_[^_].*", name)}


def private_uses(source, names):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            name, owner = node.attr, ast.unparse(node.value)
            is_below_torch = owner.startswith("torch.") and re.match(r"_[^_]", name)
            if is_below_torch or (name in names and not owner.startswith("ops")):
                yield name
        elif isinstance(node, ast.Import | ast.ImportFrom):
            text = ast.unparse(node).partition(" as ")[0]
            if re.match(r"(from|import) torch\b.*[ .]_[^_]", text):
                yield text
        elif isinstance(node, ast.Assign) and getattr(node.targets[0], "attr", "") == "data":
            yield ".data ="  # What it does to autograd's state is nowhere documented.


def test_one_folder_holds_those_of_python():
    names = private_names_of_torch()
    for planted in ("m._buffers", "p.data = q", "from torch.utils import _pytree", "torch.a._b"):
        assert list(private_uses(planted, names))
    uses = {
        str(path.relative_to(ROOT)): list(private_uses(path.read_text(), names))
        for path in (ROOT / "torch_sparse_ext").rglob("*.py")
        if path.parent.name != "_internals"
    }
    assert {path: found for path, found in uses.items() if found} == {}


@pytest.mark.integration
@pytest.mark.parametrize("first", ["", "import torch._dynamo"])
def test_dynamo_is_patched_whenever_it_is_imported(first):
    program = f"""
import sys, torch
{first}
import torch_sparse_ext as tse
assert ("torch._dynamo" in sys.modules) == {bool(first)}
r, x = tse.to_ragged(torch.ones(2, 2).tril(), torch.sparse_csr), torch.eye(2).flip(0)
assert torch.compile(lambda: r @ x, backend="eager", fullgraph=True)().tolist() == [[0, 1], [1, 1]]
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


@pytest.mark.integration
def test_compiled_autograd():
    torch.compiler.reset()
    layer = sparse_layer((8, 6), CSR)

    def gradients(backward, tokens):
        layer.zero_grad()
        x = torch.linspace(-1, 1, tokens * 6).view(tokens, 6).requires_grad_()
        weight = tse.softmax(tse.to_ragged(layer.weight(), torch.sparse_csc))
        backward((layer(x) * (x @ weight.mT)).sum())
        return [x.grad, *(parameter.grad for parameter in layer.parameters())]

    with torch._dynamo.config.patch(compiled_autograd=True):
        compiled = torch.compile(lambda loss: loss.backward(), backend="aot_eager")
        for tokens in (3, 3, 5):
            assert_close(gradients(compiled, tokens), gradients(torch.Tensor.backward, tokens))
    assert torch._dynamo.utils.counters["compiled_autograd"]["captures"] > 0


def test_a_long_chain_of_steps_is_freed_without_recursion():
    r, x = tse.to_ragged(torch.eye(1), CSR), torch.ones(1, 1, requires_grad=True)
    out = x
    for _ in range(50_000):
        out = r @ out
    assert torch.autograd.grad(out, x)[0].item() == 1
    del out


def test_saved_tensor_hooks_see_values_but_not_indices():
    layer, seen = sparse_layer(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: seen.append(t.dtype) or t, lambda t: t):
        layer(torch.randn(3, 5, 6)).sum().backward()
        torch.ones(1, dtype=torch.float64, requires_grad=True).sin()
    assert set(seen) == {torch.float32, torch.float64}


def test_large_results_come_from_our_allocator():
    assert tse.to_dense(tse.to_ragged(torch.eye(1024), CSR)).data_ptr() % 2**21 == 0


@pytest.mark.parametrize(("layout", "number"), tensors._LAYOUT_NUMBERS.items(), ids=str)
def test_the_numbers_of_layouts(layout, number):
    blocksize = (1, 1) if "sparse_b" in str(layout) else None
    assert (
        torch.ops.aten.to_sparse(torch.eye(2), layout=number, blocksize=blocksize).layout == layout
    )
