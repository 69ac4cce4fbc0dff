"""Capture and replay of a CUDA graph, on a GPU or on the emulated one."""

import contextlib
from unittest import mock

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import devices

aten = torch.ops.aten
WAITING = (aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select)
KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def memory_of(tensor):
    """An alias that later changes of the tensor's shape leave alone."""
    return tensor.as_strided(tensor.shape, tensor.stride())


def has_memory(tensor):
    return isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided


class EmulatedGraph(TorchDispatchMode):
    """The emulation records our launches. This records ATen's kernels between them, also those
    inside our operators, and keeps all their memory."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        with self:
            if (result := operator.decompose(*arguments, **options)) is not NotImplemented:
                return result
            if operator.namespace == "sparse_ext":
                return operator.redispatch(KERNEL, *arguments, **options)
        assert operator.overloadpacket not in WAITING, f"the host waits in {operator}"
        inputs = pytree.tree_map_only(has_memory, memory_of, (arguments, options))
        result = operator(*arguments, **options)
        results = [memory_of(each) for each in pytree.tree_leaves(result) if has_memory(each)]
        is_kernel = not (
            operator.is_view
            or torch.Tag.inplace_view in operator.tags
            or "empty" in operator.__name__
        )
        done = devices.emulation().emulation_captured()
        self.steps.append((done, operator if is_kernel else None, inputs, results))
        return result

    @contextlib.contextmanager
    def capture(self):
        devices.emulation().emulation_set_capturing(True)
        try:
            # Python reads flags on the host where it takes a tensor for the CPU's.
            with (
                self,
                mock.patch("torch_sparse_ext._internals.tensors.has_data", return_value=False),
            ):
                yield
        finally:
            devices.emulation().emulation_set_capturing(False)

    def replay(self):
        """It moves no version counter."""
        emulation, done = devices.emulation(), 0
        with torch._C._AutoDispatchBelowADInplaceOrView():
            for end, operator, (arguments, options), results in self.steps:
                emulation.emulation_replay(done, end)
                done = end
                if operator is not None:
                    again = filter(has_memory, pytree.tree_leaves(operator(*arguments, **options)))
                    for result, new in zip(results, again, strict=True):
                        if result.data_ptr() != new.data_ptr():
                            result.copy_(new)
        emulation.emulation_replay(done, emulation.emulation_captured())


@contextlib.contextmanager
def captured(device, warm_up=lambda: None):
    """Gives the graph. As torch asks, `warm_up` runs on the stream of the capture."""
    if device == "emulated":
        graph = EmulatedGraph()
        warm_up()
        with graph.capture():
            yield graph
        return
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        warm_up()
    with torch.cuda.graph(graph, stream=stream):
        yield graph
