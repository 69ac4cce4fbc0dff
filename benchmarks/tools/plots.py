"""The pictures in docs/performance.md."""

import matplotlib.pyplot as plt
from matplotlib.colors import LogNorm

from .sweep import BLOCKS, PERCENTS, SHAPES, TOKENS


def draw_sweep(maps, path):
    figure, grid = plt.subplots(
        len(SHAPES), len(BLOCKS), figsize=(11, 9), sharex=True, sharey=True, layout="constrained"
    )
    for (shape, block), ratios in maps.items():
        axes = grid[SHAPES.index(shape), BLOCKS.index(block)]
        axes.imshow(ratios, cmap="RdBu", norm=LogNorm(1 / 16, 16), aspect="auto")
        for row, line in enumerate(ratios):
            for column, ratio in enumerate(line):
                color = "black" if 0.2 < ratio < 5 else "white"
                axes.text(
                    column,
                    row,
                    f"{ratio:.{int(ratio < 9.95)}f}",
                    ha="center",
                    va="center",
                    color=color,
                )
        axes.set_title("{} x {}, blocks of {}x{}".format(*shape, *block), fontsize=10)
        axes.set_xticks(range(len(TOKENS)), TOKENS)
        axes.set_yticks(range(len(PERCENTS)), [f"{percent}%" for percent in PERCENTS])
    figure.suptitle("Times faster than the fastest dense layer")
    figure.supxlabel("tokens")
    figure.supylabel("sparsity")
    figure.savefig(path, dpi=85)


def draw_lengths(curves, path):
    figure, pair = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
    for which, (axes, label) in enumerate(
        zip(pair, ("time (ms)", "added memory (MB)"), strict=True)
    ):
        for name, points in curves.items():
            axes.loglog(list(points), [each[which] for each in points.values()], "o-", label=name)
        axes.set(xlabel="tokens", ylabel=label)
    pair[0].legend()
    figure.savefig(path, dpi=90)


def draw_ratios(ratios, path):
    figure, axes = plt.subplots(figsize=(8, len(ratios) / 4), layout="constrained")
    axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1)
    axes.axvline(1, color="black")
    axes.set(xlabel="times faster than the fastest peer", xscale="log", ymargin=0.005)
    axes.set_xticks([0.5, 1, 2, 4, 8, 16], ["0.5", "1", "2", "4", "8", "16"])
    axes.set_xticks([], minor=True)
    axes.invert_yaxis()
    figure.savefig(path, dpi=100)
