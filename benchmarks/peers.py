"""The loops that people write without riemgame."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import geoopt

Loss = Callable[[], Tensor]


def stiefel(tall: Tensor) -> nn.Parameter:
    """A copy on geoopt's fastest Stiefel manifold."""
    return geoopt.ManifoldParameter(tall.detach().clone().contiguous(), manifold=geoopt.EuclideanStiefel())


def sphere(vector: Tensor) -> nn.Parameter:
    return geoopt.ManifoldParameter(vector.detach().flatten().clone(), manifold=geoopt.Sphere())


def gda_loop(f: Loss, xs: Sequence[Tensor], ys: Sequence[Tensor], lr: float, tau: float) -> Callable[[], None]:
    """τ-GDA with `torch.optim.SGD` and `RiemannianSGD`: one backward pass, and the critic's sign flipped."""
    descend, ascend = torch.optim.SGD(xs, lr), geoopt.optim.RiemannianSGD(ys, tau * lr)

    def step() -> None:
        descend.zero_grad()
        ascend.zero_grad()
        f().backward()
        for y in ys:
            y.grad.neg_()
        descend.step()
        ascend.step()

    return step


def sga_loop(
    f: Loss, xs: Sequence[Tensor], ys: Sequence[Tensor], lr: float, tau: float, theta: float, asymptotic: bool = False
) -> Callable[[], None]:
    """τ-SGA by double backward, with the canonical metric and the SVD retraction."""

    def riemannian(grads: Sequence[Tensor]) -> list[Tensor]:
        return [_canonical(y.detach(), g) if _constrained(y) else g for y, g in zip(ys, grads, strict=True)]

    def product(slopes: Sequence[Tensor], vectors: Sequence[Tensor], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        pairing = sum((slope * vector).sum() for slope, vector in zip(slopes, vectors, strict=True))
        return torch.autograd.grad(pairing, inputs, retain_graph=True, materialize_grads=True)

    def step() -> None:
        if asymptotic:
            eta = riemannian(torch.autograd.grad(f(), ys))
            value = f()
            slopes = torch.autograd.grad(value, ys, create_graph=True)
            down, up = product([value, *slopes], [1, *(theta * e for e in eta)], xs), eta
        else:
            grads = torch.autograd.grad(f(), [*xs, *ys])
            delta, eta = grads[: len(xs)], riemannian(grads[len(xs) :])
            slopes = torch.autograd.grad(f(), [*xs, *ys], create_graph=True)
            b_eta, bt_delta = product(slopes[len(xs) :], eta, xs), riemannian(product(slopes[: len(xs)], delta, ys))
            down = [d + theta * b for d, b in zip(delta, b_eta, strict=True)]
            up = [e - theta / tau**2 * b for e, b in zip(eta, bt_delta, strict=True)]
        with torch.no_grad():
            for x, d in zip(xs, down, strict=True):
                x.sub_(d, alpha=lr)
            for y, u in zip(ys, up, strict=True):
                y.add_(u, alpha=tau * lr)
                if _constrained(y):
                    y.copy_(svd_projection(y) if y.ndim == 2 else y / y.norm())

    return step


def svd_projection(matrix: Tensor) -> Tensor:
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    return left @ right


def alternating_loop(
    critic_loss: Loss, generator_loss: Loss, opt_g: torch.optim.Optimizer, opt_d: torch.optim.Optimizer
) -> Callable[[], None]:
    """The usual GAN loop, for any two optimizers."""
    own = [[param for group in opt.param_groups for param in group["params"]] for opt in (opt_d, opt_g)]

    def step() -> None:
        for opt, loss, params in zip((opt_d, opt_g), (critic_loss, generator_loss), own, strict=True):
            opt.zero_grad()
            loss().backward(inputs=params)
            opt.step()

    return step


def _constrained(y: Tensor) -> bool:
    return isinstance(y, geoopt.ManifoldParameter)


def _canonical(x: Tensor, g: Tensor) -> Tensor:
    return g - x @ (g.T @ x) if x.ndim == 2 else g - x * (g @ x)
