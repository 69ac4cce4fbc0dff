"""The tables through which torch's utilities learn of a new container."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils.data._utils.collate import collate, default_collate_fn_map


def register_collation(kind: type, function: Callable[[Any], Any]) -> None:
    """torch documents this table, in a private module."""
    default_collate_fn_map[kind] = lambda batch, **_: function(batch)


def collate_with(batch: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """`default_collate`, but `function` joins the items of that kind."""
    return collate(
        batch, collate_fn_map={**default_collate_fn_map, kind: lambda items, **_: function(items)}
    )


def register_pytree(
    kind: type,
    names: Sequence[str],
    context_of: Callable[[Any], Any],
    build: Callable[[list[Any], Any], Any],
) -> None:
    """The public way takes only dataclasses, and would rebuild one through its checks."""
    _pytree.register_pytree_node(
        kind,
        lambda node: ([getattr(node, name) for name in names], context_of(node)),
        lambda leaves, context: build(list(leaves), context),
        serialized_type_name=f"{kind.__module__}.{kind.__name__}",
        flatten_with_keys_fn=lambda node: (
            [(_pytree.GetAttrKey(name), getattr(node, name)) for name in names],
            context_of(node),
        ),
    )


def forget_dispatch(names: Sequence[str]) -> None:
    """After a change to these ATen operators' kernels. Tracing keeps which key has one."""
    for name in names:
        packet, _, overload = name.partition(".")
        getattr(getattr(torch.ops.aten, packet), overload or "default")._dispatch_cache.clear()
