"""The pictures in docs/performance.md."""

import matplotlib.pyplot as plt

from .crossover import DENSITIES


def draw_crossover(curves, path):
    figure, axes = plt.subplots(figsize=(6.5, 4), layout="constrained")
    for block, curve in curves.items():
        axes.loglog(
            [100 * d for d in DENSITIES],
            curve,
            marker=".",
            label=f"{block}x{block}" if block > 1 else "CSR",
        )
    axes.axhline(1, color="black", linewidth=1)
    axes.set(xlabel="density (%)", ylabel="times faster than dense bmm")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3, which="both")
    axes.legend()
    figure.savefig(path, dpi=100)


def draw_ratios(ratios, path):
    figure, axes = plt.subplots(figsize=(7.5, 6), layout="constrained")
    measured, targets = zip(*ratios.values(), strict=True)
    axes.barh(list(ratios), measured, label="measured")
    axes.scatter(targets, list(ratios), color="black", marker="|", s=150, label="target")
    axes.set(xlabel="times faster than the fastest peer")
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(path, dpi=100)
