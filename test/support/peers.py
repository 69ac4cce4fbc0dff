"""Other libraries that tests compare with."""

from unittest import mock

import pytest
import torch


def pytorch_geometric():
    """Skips the test without it. Its import calls `torch.jit.script`, which torch 2.16 lacks."""
    with mock.patch.object(torch.jit, "script", lambda scripted: scripted, create=True):
        return pytest.importorskip("torch_geometric")
