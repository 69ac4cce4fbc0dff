"""Makes torch's AveragedModel keep each sparse weight's average on that weight's pattern."""

import copy
import functools
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from ._steps import commit

# The SparseWeights that have averaged each one.
_AVERAGES: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()


def averages_of(weight: nn.Module) -> list[Any]:
    return list(_AVERAGES.get(weight, ()))


class _WithoutPatterns:
    """A model whose buffers lack those of its sparse weights.

    With `use_buffers`, the average of two equal integers could be one less than they are.
    """

    def __init__(self, model: nn.Module, weights: list[Any]) -> None:
        self.parameters, self.all_buffers = model.parameters, model.buffers
        self.hidden = {id(buffer) for weight in weights for buffer in weight.buffers()}

    def buffers(self) -> Iterator[Tensor]:
        return (buffer for buffer in self.all_buffers() if id(buffer) not in self.hidden)


def patch_averaged_model(kind: Any) -> None:
    """`kind` is SparseWeight. AveragedModel has no hook for this."""
    update: Any = AveragedModel.update_parameters

    @functools.wraps(update)
    def update_parameters(self: AveragedModel, model: nn.Module) -> None:
        averages, sources = (
            [module for module in root.modules() if isinstance(module, kind)]
            for root in (self.module, model)
        )
        if not averages and not sources:
            return update(self, model)
        if [each.shape for each in averages] != [each.shape for each in sources]:
            raise RuntimeError(
                "SparseWeight: expected an AveragedModel with the model's sparse layers, got "
                f"{len(averages)} for {len(sources)}, or other shapes; make it after sparsify"
            )
        for average, source in zip(averages, sources, strict=True):
            commit(kind._steps_to_follow(average, source))
            _AVERAGES.setdefault(source, weakref.WeakSet()).add(average)
        view = copy.copy(self)  # It shares the parameters and the count of updates.
        vars(view)["module"] = _WithoutPatterns(self.module, averages)
        return update(view, _WithoutPatterns(model, sources))

    AveragedModel.update_parameters = update_parameters  # type: ignore[method-assign]
