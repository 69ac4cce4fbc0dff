"""Heat in a square plate with an inclusion: assemble, solve, and fit the inclusion's conductivity.

Each plate of the batch has its inclusion in another place. The gradient goes through the solve, the
boundary condition and the assembly.
"""

import argparse
import math

import torch

import torch_sparse_ext as tse

# Of a square element with four nodes and conductivity 1.
STIFFNESS = (
    torch.tensor([[4, -1, -2, -1], [-1, 4, -1, -2], [-2, -1, 4, -1], [-1, -2, -1, 4]]).double() / 6
)


class Plates:
    def __init__(self, count, side):
        grid = torch.arange((side + 1) ** 2).view(side + 1, side + 1)
        corners = [grid[:-1, :-1], grid[:-1, 1:], grid[1:, 1:], grid[1:, :-1]]
        nodes = torch.stack(corners, -1).view(-1, 4)
        ends = torch.arange(count).view(-1, 1, 1, 1), nodes[:, :, None], nodes[:, None, :]
        indices = [index.flatten() for index in torch.broadcast_tensors(*ends)]
        self.plan = tse.TripletPlan(indices, (count, grid.numel(), grid.numel()))
        self.inner = grid[1:-1, 1:-1].flatten()  # The boundary is held at 0.
        self.heat = torch.full((count, len(self.inner)), 1 / side**2, dtype=torch.float64)

        centres = torch.cartesian_prod(*[(torch.arange(side) + 0.5) / side] * 2)
        self.is_inclusion = torch.cdist(0.3 + 0.4 * torch.rand(count, 2), centres) < 0.2

    def temperatures(self, conductivity):
        by_element = torch.where(self.is_inclusion, conductivity, 1)
        assembled = self.plan((by_element[..., None, None] * STIFFNESS).flatten())
        return tse.linalg.solve(assembled[:, self.inner][:, :, self.inner], self.heat)


def draw(path, plates, measured, side):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(
        1, len(measured), figsize=(2.4 * len(measured), 2.4), squeeze=False
    )
    for axis, temperature, inclusion in zip(axes[0], measured, plates.is_inclusion, strict=True):
        axis.contourf(temperature.view(side - 1, side - 1), 14, cmap="inferno", extent=(0, 1, 0, 1))
        axis.contour(inclusion.view(side, side), [0.5], colors="white", extent=(0, 1, 0, 1))
        axis.set(aspect=1, xticks=[], yticks=[])
    figure.savefig(path, bbox_inches="tight", dpi=80)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plates", type=int, default=4)
    parser.add_argument("--side", type=int, default=64, help="in elements")
    parser.add_argument("--picture", help="a file to draw the temperatures in")
    options = parser.parse_args()
    torch.manual_seed(0)
    plates, truth = Plates(options.plates, options.side), torch.tensor(5.0).double()
    measured = plates.temperatures(truth)
    print(f"{len(measured)} systems of {measured.shape[1]} unknowns")

    logarithm = torch.zeros((), dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [logarithm], tolerance_grad=1e-10, tolerance_change=0, line_search_fn="strong_wolfe"
    )

    def closure():
        optimizer.zero_grad()
        error = plates.temperatures(logarithm.exp()) - measured
        loss = error.square().sum() / measured.square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    fitted = math.exp(logarithm.item())
    assert math.isclose(fitted, truth, rel_tol=1e-4)
    print(f"the fitted conductivity is {fitted:.4f}, and the true one {truth:.4f}")
    if options.picture:
        draw(options.picture, plates, measured, options.side)
