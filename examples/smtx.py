"""Reads the pruning patterns of the Deep Learning Matrix Collection."""

from pathlib import Path

import torch


def read_mask(path):
    """An .smtx file has three lines: `rows, columns, nse`; the row offsets; the column indices."""
    lines = Path(path).read_text(encoding="utf-8-sig").replace(",", " ").strip().splitlines()
    try:
        (rows, columns, _), offsets, indices = (
            [int(word) for word in line.split()] for line in lines
        )
        mask = torch.zeros(rows, columns, dtype=torch.bool)
        mask[torch.repeat_interleave(torch.tensor(offsets).diff()), torch.tensor(indices)] = True
    except (ValueError, IndexError, RuntimeError) as error:
        raise SystemExit(f"{path} is not an .smtx file: {error}") from error
    return mask
