"""Heat in a square plate with an inclusion: assemble, solve, and fit the inclusion's conductivity.

Each plate of the batch has its inclusion in another place.
"""

import argparse
import math

import scipy.sparse.linalg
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
        self.heat = torch.full((count, len(self.inner), 1), 1 / side**2, dtype=torch.float64)

        centres = torch.cartesian_prod(*[(torch.arange(side) + 0.5) / side] * 2)
        self.is_inclusion = torch.cdist(0.3 + 0.4 * torch.rand(count, 2), centres) < 0.2

    def matrices(self, conductivity):
        by_element = torch.where(self.is_inclusion, conductivity, 1)
        assembled = self.plan((by_element[..., None, None] * STIFFNESS).flatten())
        return assembled[:, self.inner][:, :, self.inner]


@torch.no_grad()
def conjugate_gradients(a, b, tolerance=1e-11):
    """For each system of the batch, preconditioned by its diagonal."""
    diagonal = a.diagonal()[..., None]
    x, residual = torch.zeros_like(b), b
    direction = residual / diagonal
    size = residual.mT @ direction
    for _ in range(b.shape[1]):
        is_open = residual.norm(dim=1, keepdim=True) > tolerance * b.norm(dim=1, keepdim=True)
        if not is_open.any():
            break
        image = a @ direction
        step = torch.where(is_open, size / (direction.mT @ image), 0)
        x, residual = x + step * direction, residual - step * image
        size, last_size = residual.mT @ (residual / diagonal), size
        direction = residual / diagonal + torch.where(is_open, size / last_size, 0) * direction
    return x


def misfit(plates, conductivity, measured):
    """The squared error, whose gradient comes from one more solve and not from the iterations."""
    a = plates.matrices(conductivity)
    temperature = conjugate_gradients(a, plates.heat)
    error = (temperature - measured) / measured.norm()
    adjoint = conjugate_gradients(a.mT, 2 * error / measured.norm())
    sensitivity = -(adjoint * (a @ temperature)).sum()
    return error.square().sum() + sensitivity - sensitivity.detach()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plates", type=int, default=4)
    parser.add_argument("--side", type=int, default=64, help="in elements")
    options = parser.parse_args()
    torch.manual_seed(0)
    plates, truth = Plates(options.plates, options.side), torch.tensor(5.0).double()
    a = plates.matrices(truth)
    measured = conjugate_gradients(a, plates.heat)
    for matrix, heat, temperature in zip(a, plates.heat, measured, strict=True):
        exact = scipy.sparse.linalg.spsolve(tse.to_scipy(matrix), heat.numpy())
        torch.testing.assert_close(temperature[:, 0], torch.from_numpy(exact))
    print(f"{len(a)} systems of {a.shape[1]} unknowns match SciPy's solver")

    logarithm = torch.zeros((), dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [logarithm], tolerance_grad=1e-10, tolerance_change=0, line_search_fn="strong_wolfe"
    )

    def closure():
        optimizer.zero_grad()
        loss = misfit(plates, logarithm.exp(), measured)
        loss.backward()
        return loss

    optimizer.step(closure)
    fitted = math.exp(logarithm.item())
    assert math.isclose(fitted, truth, rel_tol=1e-4)
    print(f"the fitted conductivity is {fitted:.4f}, and the true one {truth:.4f}")
