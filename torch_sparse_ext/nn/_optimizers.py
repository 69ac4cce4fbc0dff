"""Guards against what torch.optim would do to a module with a pattern."""

import contextlib
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.optim.swa_utils import AveragedModel

_former_shapes: weakref.WeakKeyDictionary[Any, set[torch.Size]] = weakref.WeakKeyDictionary()


def note_resized(module: torch.nn.Module, former_shape: torch.Size) -> None:
    """From now on, a step with state for that shape of `module.values` raises an error.

    Fused optimizers do not compare shapes, and would write past the end of their state.
    """
    _watch_steps()
    _former_shapes.setdefault(module, set()).add(former_shape)


@functools.cache
def _watch_steps() -> None:
    register_optimizer_step_pre_hook(_refuse_stale_state)


def _refuse_stale_state(optimizer: Any, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling():  # Tracing compares the shapes.
        return
    for module, former in list(_former_shapes.items()):
        values = module.values
        for name, state in optimizer.state.get(values, {}).items():
            if isinstance(state, Tensor) and state.shape != values.shape and state.shape in former:
                raise RuntimeError(
                    f"SparseWeight: the optimizer's {name!r} has shape {list(state.shape)}, from "
                    f"before a pattern with values of shape {list(values.shape)} was loaded; make "
                    "a new optimizer, or load its state too"
                )


def keep_out_of_averages(kind: Any, names: Sequence[str]) -> None:
    """Makes AveragedModel copy these buffers of each module of `kind`, whatever `use_buffers` says.

    It has no hook for that, and its average of two equal integers can be one less than they are.
    """
    update = AveragedModel.update_parameters

    @functools.wraps(update)
    def update_parameters(self: AveragedModel, model: torch.nn.Module) -> None:
        copies, sources = (
            [module for module in root.modules() if isinstance(module, kind)]
            for root in (self.module, model)
        )
        with contextlib.ExitStack() as restore:
            for module in copies + sources:
                for name in names:
                    restore.callback(setattr, module, name, getattr(module, name))
                    setattr(module, name, None)
            update(self, model)
        for copy, source in zip(copies, sources, strict=False):
            copy._take_pattern(source)

    AveragedModel.update_parameters = update_parameters  # type: ignore[method-assign]
