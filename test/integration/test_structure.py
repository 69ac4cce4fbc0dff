"""The package's folders import one way, and its public signatures have real types."""

import ast
import graphlib
import importlib.util
import inspect
import re
from pathlib import Path

import pytest

import torch_sparse_ext as tse
from torch_sparse_ext._ragged.methods import Methods

PACKAGE = Path(tse.__file__).parent
# A folder may import those before it. The root, "", gathers the public names.
FLOORS = [
    "_internals",
    "_core",
    "_ragged",
    "_functional",
    "_migrations",
    "linalg",
    "nn",
    "",
    "huggingface",
]


def module_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


MODULES = {module_of(path): path for path in PACKAGE.rglob("*.py")}


def imports_of(path):
    """Of the package's own modules, also within functions."""
    package = module_of(path.with_name("__init__.py"))
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom):
            home = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for name in (f"{home}.{alias.name}" for alias in node.names if home in MODULES):
                yield name if name in MODULES else home


def floor_of(module):
    return FLOORS.index([*module.split("."), ""][1])


def test_imports_go_one_way():
    graph = {module: set(imports_of(path)) for module, path in MODULES.items()}
    assert "torch_sparse_ext._core.library" in graph["torch_sparse_ext._ragged.array"]
    upward = [
        (module, used)
        for module in graph
        for used in graph[module]
        if floor_of(used) > floor_of(module) or used == "torch_sparse_ext"
    ]
    assert upward == []
    graphlib.TopologicalSorter(graph).prepare()  # It raises on a cycle.


def test_the_table_of_methods_is_filled():
    assert [name for name in Methods.__annotations__ if name not in vars(tse.RaggedSparse)] == []


PUBLIC = [
    getattr(home, name)
    for home in (tse, tse.linalg, tse.nn)
    for name in home.__all__
    if name not in FLOORS
]


@pytest.mark.parametrize("function", [*PUBLIC, tse.sum], ids=lambda each: each.__name__)
def test_a_public_signature_has_no_any(function):
    assert not re.search(r"\bAny\b", str(inspect.signature(function)))
