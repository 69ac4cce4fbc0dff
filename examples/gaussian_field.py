"""Fits a Gaussian field on a grid to noisy samples of a few of its cells, by the exact likelihood.

The field's precision is Q = tau^2 (kappa^2 + L)^2, with the grid's Laplacian L, which makes it a
Matern field. The likelihood needs two log-determinants and one solve, and autograd does the rest.
"""

import argparse
import math

import torch

import torch_sparse_ext as tse


def grid_laplacian(side):
    differences = tse.diag(torch.ones(side - 1).double(), 1)[:-1] - tse.eye(side).double()[:-1]
    line, identity = differences.mT @ differences, tse.eye(side).double()
    return torch.kron(line, identity) + torch.kron(identity, line)


class Field:
    def __init__(self, side):
        self.laplacian, self.identity = grid_laplacian(side), tse.eye(side**2).double()

    def root(self, tau, kappa):
        """Q is its square."""
        return tau * (self.laplacian + kappa**2 * self.identity)

    def sample(self, tau, kappa):
        noise = torch.randn(self.identity.shape[0], dtype=torch.float64)
        return tse.linalg.solve(self.root(tau, kappa), noise)

    def posterior(self, tau, kappa, sigma, is_seen, samples):
        """The field's mean, and minus the log-likelihood of the samples, but for a constant."""
        root, weights = self.root(tau, kappa), is_seen / sigma**2
        factor = tse.linalg.cholesky(root @ root + tse.diag(weights))
        mean = factor.solve(weights * samples)
        volume = factor.slogdet().logabsdet - 2 * tse.linalg.slogdet(root).logabsdet
        misfit = (weights * samples * (samples - mean)).sum()
        return mean, (volume + misfit) / 2 + is_seen.sum() * sigma.log()


def draw(path, side, panels):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(1, len(panels), figsize=(2.8 * len(panels), 2.8))
    reach = float(panels["the field"].abs().max())
    for axis, (title, values) in zip(axes, panels.items(), strict=True):
        axis.imshow(values.view(side, side), cmap="coolwarm", vmin=-reach, vmax=reach)
        axis.set(title=title, xticks=[], yticks=[])
    figure.savefig(path, bbox_inches="tight", dpi=80)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=128, help="in cells")
    parser.add_argument("--picture", help="a file to draw the fields in")
    options = parser.parse_args()
    torch.manual_seed(0)
    field = Field(options.side)
    truth = torch.tensor([2.0, 0.15, 0.2], dtype=torch.float64)
    hidden = field.sample(*truth[:2])
    is_seen = (torch.rand_like(hidden) < 0.3).double()
    samples = (hidden + truth[2] * torch.randn_like(hidden)) * is_seen

    logarithms = torch.zeros(3, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([logarithms], max_iter=40, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = field.posterior(*logarithms.exp(), is_seen, samples)[1] / is_seen.sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    fitted = logarithms.detach().exp()
    for name, estimate, true in zip(("tau", "kappa", "sigma"), fitted, truth, strict=True):
        print(f"{name} is fitted as {estimate:.3f}, and is {true:.3f}")
    mean, loss = field.posterior(*fitted, is_seen, samples)
    assert loss <= field.posterior(*truth, is_seen, samples)[1]
    print("the fit is at least as likely as the truth")
    if options.picture:
        seen = samples.masked_fill(is_seen == 0, math.nan)
        draw(
            options.picture, options.side, {"the field": hidden, "samples": seen, "its mean": mean}
        )
