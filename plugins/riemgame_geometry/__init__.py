"""The bundled manifolds, metrics and retractions."""

from riemgame import Register, hookimpl
from riemgame_geometry.euclidean import Add, Euclidean, EuclideanMetric
from riemgame_geometry.polar import Polar
from riemgame_geometry.sphere import Normalize, Oblique, Sphere, SphereCayley, SphereExp
from riemgame_geometry.stiefel import CanonicalMetric, Stiefel


@hookimpl
def riemgame_register_manifolds(register: Register) -> None:
    for manifold in (Euclidean, Sphere, Oblique, Stiefel):
        register(manifold.name, manifold)


@hookimpl
def riemgame_register_metrics(register: Register) -> None:
    for manifold in ("euclidean", "sphere", "oblique", "stiefel"):
        register("euclidean", EuclideanMetric, manifold=manifold)
    for manifold in ("sphere", "oblique"):
        register("canonical", EuclideanMetric, manifold=manifold)
    register("canonical", CanonicalMetric, manifold="stiefel")


@hookimpl
def riemgame_register_retractions(register: Register) -> None:
    register("exp", Add, manifold="euclidean")
    for manifold in ("sphere", "oblique"):
        for name in ("polar", "svd", "qr"):
            register(name, Normalize, manifold=manifold)
        register("cayley", SphereCayley, manifold=manifold)
        register("exp", SphereExp, manifold=manifold)
    register("polar", Polar, manifold="stiefel")
