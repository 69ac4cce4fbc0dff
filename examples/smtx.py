"""Reads the pruning patterns of the Deep Learning Matrix Collection."""

from pathlib import Path

import torch

import torch_sparse_ext as tse


def read_mask(path):
    """An .smtx file has three lines: `rows, columns, nse`; the row offsets; the column indices."""
    try:
        words = Path(path).read_text(encoding="utf-8-sig").replace(",", " ").split()
        rows, columns, nse, *numbers = map(int, words)
        offsets, indices = torch.tensor(numbers).split([rows + 1, nse])
        stored = torch.ones(nse, dtype=torch.bool)
        pattern = tse.RaggedSparse(offsets, indices, stored, (rows, columns), torch.sparse_csr)
    except (OSError, ValueError, RuntimeError) as error:
        raise SystemExit(f"cannot read {path} as an .smtx file: {error}") from error
    return pattern.to_dense()
