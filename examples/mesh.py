"""Smooths a noisy torus, finds its lowest modes, and differentiates both by its vertices."""

import argparse
import math

import torch

import torch_sparse_ext as tse


class Surface:
    """The matrices of a triangle mesh, for any positions of its vertices."""

    def __init__(self, faces, count):
        self.faces, self.count = faces, count
        # The edge opposite each corner, both ways, and then the diagonal.
        i, j = faces.roll(1, 1).flatten(), faces.roll(2, 1).flatten()
        every = torch.arange(count)
        indices = [torch.cat([i, j, every]), torch.cat([j, i, every])]
        self.plan = tse.TripletPlan(indices, (count, count))

    def weights(self, vertices):
        """Half the cotangent at each corner, and each vertex's sum of those and its area."""
        a, b, c = vertices.T.contiguous().index_select(1, self.faces.T.flatten()).chunk(3, 1)
        u, v, w = c - b, a - c, b - a
        uv, vw, wu = (u * v).sum(0), (v * w).sum(0), (w * u).sum(0)
        areas = (uv * vw + vw * wu + wu * uv).sqrt() / 2
        halves = torch.stack([vw, wu, uv], 1) / (-4 * areas[:, None])

        def at_vertices(of_corners):
            return areas.new_zeros(self.count).index_add(
                0, self.faces.flatten(), of_corners.flatten()
            )

        sums = at_vertices(halves.sum(1, keepdim=True) - halves)
        return halves.flatten(), sums, at_vertices(areas[:, None].expand(-1, 3) / 3)

    def smoothed(self, vertices, time):
        """One implicit step of diffusion: (M + time L) x = M vertices."""
        halves, sums, mass = self.weights(vertices)
        matrix = self.plan(torch.cat([-time * halves, -time * halves, mass + time * sums]))
        return tse.linalg.solve(matrix, mass[:, None] * vertices)

    def modes(self, vertices, k):
        """L v = lambda M v. The first is constant, and a torus has the next ones in pairs."""
        halves, sums, mass = self.weights(vertices)
        return tse.linalg.eigsh(self.plan(torch.cat([-halves, -halves, sums])), k, M=tse.diag(mass))


def torus(around, across):
    steps = (torch.arange(count).double() * 2 * math.pi / count for count in (around, across))
    u, v = torch.meshgrid(*steps, indexing="ij")
    radius = 1 + 0.4 * v.cos()
    vertices = torch.stack([radius * u.cos(), radius * u.sin(), 0.4 * v.sin()], -1).view(-1, 3)
    a = torch.arange(around * across).view(around, across)
    b, c, d = a.roll(-1, 0), a.roll((-1, -1), (0, 1)), a.roll(-1, 1)
    return vertices, torch.stack([a, b, c, a, c, d], -1).view(-1, 3)


def distance_from_torus(vertices):
    tube = torch.hypot(vertices[:, :2].norm(dim=1) - 1, vertices[:, 2])
    return (tube - 0.4).square().mean().sqrt()


def draw(path, faces, panels):
    from matplotlib import pyplot

    figure = pyplot.figure(figsize=(3 * len(panels), 2.4))
    for place, (title, vertices, colours) in enumerate(panels, 1):
        axis = figure.add_subplot(1, len(panels), place, projection="3d", title=title)
        style = {"color": "wheat"} if colours is None else {"cmap": "coolwarm"}
        surface = axis.plot_trisurf(
            *vertices.detach().T, triangles=faces, antialiased=False, **style
        )
        if colours is not None:
            surface.set_array(colours.detach()[faces].mean(1))
            surface.autoscale()
        axis.set_box_aspect((1, 1, 0.3), zoom=1.4)
        axis.set_axis_off()
    figure.savefig(path, bbox_inches="tight", dpi=80)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--around", type=int, default=192, help="vertices along the torus")
    parser.add_argument("--picture", help="a file to draw the results in")
    options = parser.parse_args()
    torch.manual_seed(0)
    clean, faces = torus(options.around, options.around // 3)
    noisy = (clean + torch.randn_like(clean) / options.around).requires_grad_()
    surface = Surface(faces, len(clean))

    def smoothed_modes(vertices):
        smooth = surface.smoothed(vertices, time=16 / options.around**2)
        return smooth, *surface.modes(smooth, 7)

    smooth, values, vectors = smoothed_modes(noisy)
    before, after = distance_from_torus(noisy.detach()), distance_from_torus(smooth.detach())
    print(f"{len(clean)} vertices are {before:.4f} from the torus, and {after:.4f} once smoothed")
    print("the lowest eigenvalues are", *(f"{value:.3f}" for value in values.detach().abs()))

    (gradient,) = torch.autograd.grad(values.sum(), noisy)
    step = 1e-6 * torch.randn_like(clean)
    with torch.no_grad():
        change = (smoothed_modes(noisy + step)[1] - smoothed_modes(noisy - step)[1]).sum() / 2
    torch.testing.assert_close((gradient * step).sum(), change, rtol=1e-3, atol=0)
    print("the gradient of their sum matches a finite difference")
    if options.picture:
        modes = [(f"mode {i}", smooth, vectors[:, i]) for i in (1, 3, 5)]
        draw(options.picture, faces, [("noisy", noisy, None), ("smoothed", smooth, None), *modes])
