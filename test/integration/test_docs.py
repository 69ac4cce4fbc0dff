"""The manual's samples run, and its links, signatures and table of support are true."""

import doctest
import inspect
import math
import operator
import re

import pytest
import torch

import torch_sparse_ext as tse
from calls import as_leaf
from devices import ROOT
from oracle import CSR
from strategies import COMPLEX, EVERY_DTYPE, NUMBERS, REAL, every_kind

PUBLIC = {*tse.__all__, "sum"}
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.integration
@each_page
def test_samples(page):
    assert {language for language, _ in blocks(page)} <= {"pycon", "sh"}
    source = "\n".join(code for language, code in blocks(page) if language == "pycon")
    for optional in re.findall(r"(?:import|from|,) (scipy|matplotlib|transformers|peft)\b", source):
        pytest.importorskip(optional)
    names = {} if page.name == "README.md" else {"math": math, "torch": torch, "tse": tse}
    samples = doctest.DocTestParser().get_doctest(source, names, page.name, str(page), 0)
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(samples).failed == 0


@each_page
def test_links_and_make_targets_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
    for target in re.findall(r"(?:`|^)make ([\w-]+)", text, re.MULTILINE):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()


def rows_of(text):
    return [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("| `")]


def test_every_public_function_has_its_signature():
    documented = set()
    for page in PAGES:
        for table in re.findall(r"^\| signature .*?(?:\n\n|\Z)", page.read_text(), re.M | re.S):
            for cell, *_ in rows_of(table):
                name = cell[1 : cell.index("(")]
                signature = inspect.signature(operator.attrgetter(name)(tse))
                bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
                assert cell == f"`{name}{inspect.Signature(bare)}`"
                documented.add(name)
    assert PUBLIC - documented == {"RaggedSparse", "TorchExtension", "build_info", "linalg", "nn"}
    assert {f"linalg.{name}" for name in tse.linalg.__all__ if name.islower()} <= documented


SHAPE = (1, 2, 4, 4)
INTEGER = [t for t in EVERY_DTYPE if not (t.is_floating_point or t.is_complex or t == torch.bool)]
DTYPES = {"all": EVERY_DTYPE, "float": REAL, "complex": COMPLEX, "integer": INTEGER}
DTYPES["real"] = [dtype for dtype in NUMBERS if not dtype.is_complex]
DTYPES |= {"numbers": NUMBERS, "bool": [torch.bool]}
SUPPORT = {
    name: columns
    for names, *columns in rows_of((ROOT / "docs/reference.md").read_text().split("\n## ")[1])
    for name in re.findall(r"\w+", names)
}


def arguments_for(name, subject, dtype):
    """By parameter name. `subject` goes where the table's "takes" applies."""
    x, y = torch.ones(2, 4, 4).to(dtype)
    rest = {
        "to_sparse_bsr": [2],
        "to_sparse_bsc": [2],
        "to_ragged": [CSR],
        "from_triplets": [torch.zeros(1, 1, dtype=torch.int64), SHAPE],
        "reshape": [(8, 4)],
        "permute": [(0, 1, 3, 2)],
        "flatten": [0, 1],
        "unflatten": [2, (2, 2)],
        "unsqueeze": [0],
        "transpose": [1, 2],
        "matmul": [y],
        "topk": [2],
        "add": [y],
        "mul": [y],
        "index_select": [2, torch.tensor([1, 0])],
    }
    special = {"masked_matmul": [x, y, subject], "stack": [[subject]], "cat": [[subject]]}
    special["attention"] = [*(torch.ones(4, 4).double() for _ in "qkv"), subject]
    values = special.get(name, [subject, *rest.get(name, [])])
    return dict(zip(inspect.signature(getattr(tse, name)).parameters, values, strict=False))


def works(name, subject, dtype):
    try:
        getattr(tse, name)(*arguments_for(name, subject, dtype).values())
    except (RuntimeError, TypeError) as error:
        assert "sparse_ext::" in str(error)
        return False
    return True


def subjects(kind, dtype):
    if kind == "strided":
        return [torch.ones(SHAPE).to(dtype)]
    return [case.build() for case in every_kind(SHAPE, dtype=dtype)]


def test_the_table_of_support_is_complete():
    others = {
        "RaggedSparse",
        "build_info",
        "linalg",
        "nn",
        "document_mask",
        "TripletPlan",
        "block_mask",
        "window_mask",
        "from_scipy",
        "to_scipy",
        "TorchExtension",
        "collate",
        "extend_torch",
        "eye",
    }
    assert set(SUPPORT) == PUBLIC - others


@pytest.mark.parametrize("name", SUPPORT)
def test_the_table_of_support_is_true(name):
    takes, dtypes, gradients, is_operator = (re.findall(r"\w+", cell) for cell in SUPPORT[name])
    assert hasattr(torch.ops.sparse_ext, name) == (is_operator == ["yes"])
    listed = [dtype for group in dtypes for dtype in DTYPES[group]]
    for kind in ("strided", "sparse"):
        for dtype in EVERY_DTYPE:
            outcomes = {works(name, subject, dtype) for subject in subjects(kind, dtype)}
            assert outcomes == {kind in takes and dtype in listed}, (kind, dtype)

    dtype = torch.float64 if torch.float64 in listed else torch.bool
    for subject in (each for kind in takes for each in subjects(kind, dtype)):
        subject, leaf = (subject, None) if dtype == torch.bool else as_leaf(subject)
        leaves = {}
        arguments = arguments_for(name, subject, torch.float64)
        for key, value in arguments.items():
            if value is subject or key in ("matrices", "tensors"):
                leaves |= {} if leaf is None else {key: leaf}
            elif torch.is_tensor(value) and value.is_floating_point():
                leaves[key] = value.requires_grad_()
        out = getattr(tse, name)(*arguments.values())
        loss = (out if out.layout == torch.strided else tse.to_dense(out)).square().sum()
        grads = torch.autograd.grad(loss, [*leaves.values()], create_graph=True, allow_unused=True)
        reached = [key for key, grad in zip(leaves, grads, strict=True) if grad is not None]
        assert reached == gradients
        assert all(grad is None or grad.requires_grad for grad in grads)
