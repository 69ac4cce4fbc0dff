"""Writes to a tensor's memory from outside torch."""

import ctypes

import torch

HAS_SEALS = torch.__version__ >= "2.14"  # Earlier ones may lack the hook, and then check more.


def at_address(address, like):
    memory = (ctypes.c_char * like.nbytes).from_address(address)
    return torch.frombuffer(memory, dtype=like.dtype).view(like.shape)


def unseen_alias(tensor):
    """torch does not learn of it, so only the kernels' own checks stand in a write's way."""
    start = tensor.storage_offset() * tensor.element_size()
    return at_address(torch._C._data_address(tensor) + start, tensor)
