"""The refusals that several functions share."""

from typing import NoReturn


def refusal(what: str, instead: str) -> str:
    return f"sparse_ext::RaggedSparse: {what} is not supported; use {instead}"


def refuse(what: str, instead: str) -> NoReturn:
    raise TypeError(refusal(what, instead))


def filling_message(name: str, what: str) -> str:
    return (
        f"sparse_ext::{name}: {what} would not keep the missing entries zero; to change only the "
        "stored ones, use r.with_values(f(r.values))"
    )


def refuse_to_fill(name: str, what: str) -> NoReturn:
    raise TypeError(filling_message(name, what))
