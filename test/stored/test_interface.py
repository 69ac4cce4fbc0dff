"""Each release's documented signatures, and its operators' schemas, still take the same calls."""

import inspect
import operator
import re

import pytest
import torch

import torch_sparse_ext as tse
from devices import ROOT


def each_line_of(name):
    files = (ROOT / "test/stored/data").glob(f"release_*/{name}")
    lines = sorted({line for file in files for line in file.read_text().splitlines()})
    assert lines
    return pytest.mark.parametrize("line", lines, ids=lambda line: line.split("(")[0])


@each_line_of("signatures.txt")
def test_signature(line):
    """Parameters may gain a default, and may be added at the end if they have one."""
    name, bracket, parameters = line.partition("(")
    member = operator.attrgetter(name)(tse)
    if not bracket:
        assert inspect.isdatadescriptor(member)
        return
    released = inspect.signature(eval(f"lambda {parameters[:-1]}: None")).parameters
    now = [p.replace(annotation=p.empty) for p in inspect.signature(member).parameters.values()]
    for old, new in zip(released.values(), now, strict=False):
        assert (new.replace(default=new.empty) if old.default is old.empty else new) == old
    assert len(now) >= len(released)
    assert all(added.default is not added.empty for added in now[len(released) :])


def as_callers_see_it(schema):
    """Neither a symbolic size nor a result's name matters to them."""
    arguments, results = str(schema).replace("SymInt", "int").split(" -> ")
    return torch._C.parse_schema(f"{arguments} -> {re.sub(r'Tensor [a-z_]+', 'Tensor', results)}")


@each_line_of("schemas.txt")
def test_schema(line):
    """Internal operators count too, since exported programs name them."""
    released = as_callers_see_it(line)
    packet = getattr(torch.ops.sparse_ext, released.name.removeprefix("sparse_ext::"))
    now = getattr(packet, released.overload_name or "default")._schema
    assert as_callers_see_it(now).is_backward_compatible_with(released)
