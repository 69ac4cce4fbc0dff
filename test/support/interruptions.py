"""Makes a call fail at any of its steps: by Ctrl-C at a line, or by running out of memory."""

import contextlib
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torch_sparse_ext as tse

KINDS_OF_FAILURE = ("interrupt", "memory")
PACKAGE = str(Path(tse.__file__).parent)


class OutOfMemory(RuntimeError):
    pass


@dataclass
class Run:
    fails_at: int | None
    steps: int = 0
    has_failed: bool = False

    def is_due(self):
        self.steps += 1
        return self.fails_at is not None and self.steps > self.fails_at


class _FullMemory(TorchDispatchMode):
    """From some operator on, only views and changes in place succeed."""

    def __init__(self, run):
        super().__init__()
        self.run = run

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if (
            any(
                each.alias_info is None and "Tensor" in str(each.type)
                for each in operator._schema.returns
            )
            and self.run.is_due()
        ):
            raise OutOfMemory("can't allocate memory")
        return operator(*args, **kwargs or {})


@contextlib.contextmanager
def _interrupting(run):
    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line" and run.is_due():
            raise KeyboardInterrupt  # Python then stops tracing.
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


@contextlib.contextmanager
def failing(kind, step):
    """The failure is swallowed. With no `step` there is none, and the run counts its steps."""
    run = Run(step)
    try:
        # An interruption at the end of a `with` can leave that block's mode on.
        with (
            torch.inference_mode(torch.is_inference_mode_enabled()),
            _interrupting(run) if kind == "interrupt" else _FullMemory(run),
        ):
            yield run
    except (KeyboardInterrupt, RuntimeError):
        if step is None or run.steps <= step:
            raise
        run.has_failed = True
