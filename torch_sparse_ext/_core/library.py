"""Loads the compiled operators, once it is sure that they were built for this torch."""

import json
from pathlib import Path
from typing import Any

import torch

_FOLDER = Path(__file__).parents[1]
_REBUILD = (
    "To rebuild it, run this in the source folder:\n"
    "    pip install --no-build-isolation --no-cache-dir --force-reinstall --no-deps .\n"
    "or, in a development checkout, `make build`."
)


def _read_record() -> dict[str, Any]:
    try:
        return dict(json.loads((_FOLDER / "_build.json").read_text()))
    except (OSError, ValueError, TypeError) as error:
        raise ImportError(f"torch_sparse_ext in {_FOLDER} is not built. {_REBUILD}") from error


def _check_record(record: dict[str, Any]) -> None:
    def release(version: object) -> str:
        return str(version).split("+")[0]

    built_and_found = {
        "torch": (release(record.get("torch")), release(torch.__version__)),
        "the C++11 ABI set to": (record.get("cxx11_abi"), torch.compiled_with_cxx11_abi()),
    }
    if record.get("cuda") is not None:
        built_and_found["a torch with CUDA"] = (record.get("torch_cuda"), torch.version.cuda)
    for what, (built, found) in built_and_found.items():
        if built != found:
            raise ImportError(
                f"torch_sparse_ext was built for {what} {built}, but found {found}. {_REBUILD}"
            )


_RECORD = _read_record()
_check_record(_RECORD)
try:
    torch.ops.load_library(_FOLDER / "_C.so")
except OSError as error:
    raise ImportError(
        f"torch_sparse_ext cannot load its library: {error.__cause__ or error}. {_REBUILD}"
    ) from error

ops = torch.ops.sparse_ext


def build_info() -> dict[str, str | bool | None]:
    """What the library was built for, and the CPU instruction set that it uses here.

    `cuda` is the version of nvcc, or None, in which case `cuda_omitted_because` says why.
    """
    return {**_RECORD, "instruction_set": ops._instruction_set()}
