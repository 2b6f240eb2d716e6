"""Iterations against dense matrices, and what they say when the budget is short."""

import numpy as np
import pytest
import torch

from analysis.known import plain, random_game
from riemgame import analyze

SHAPES = (18,), (63, 3)  # 17 + 183 dimensions


def test_matrix_free_equals_dense_at_200_dimensions():
    dense = analyze(*random_game(0, shapes=SHAPES))
    free = analyze(*random_game(0, shapes=SHAPES), dense_limit=0)
    assert len(dense.eigenvalues) == 200
    assert (free.kind, free.exact, free.converged) == ("stackelberg", False, True)
    assert free.curvature == pytest.approx(dense.curvature, rel=1e-6)
    assert free.rate - 1 == pytest.approx(dense.rate - 1, rel=1e-6)
    assert free.lr_max == pytest.approx(dense.lr_max, rel=1e-6)
    assert free.tau_sufficient == pytest.approx(dense.tau_sufficient, rel=1e-6)
    assert analyze(*random_game(0, shapes=SHAPES, **free.suggest())).rate < dense.rate


@pytest.mark.parametrize("options", [{"rule": "sga", "theta": 0.2}, {"rule": "extragradient"}, {"rule": "optimistic"}])
def test_other_rules_matrix_free(options):
    opt, game = plain(lambda x, y: x @ x + 3 * x @ y - y @ y.cumsum(0), np.zeros(2), np.zeros(2), **options)
    dense, free = analyze(opt, game), analyze(opt, game, dense_limit=0, products=4000)
    assert (free.kind, free.converged) == ("nash", True)
    assert [free.rate, free.lr_max] == pytest.approx([dense.rate, dense.lr_max], rel=1e-6)
    assert free.suggest().keys() == dense.suggest().keys()


@pytest.mark.parametrize("budget", [{"products": 100}, {"products": 400}, {"seconds": 1e-9}])
def test_a_short_budget_is_kept_and_claims_nothing(budget):
    curvatures = torch.linspace(0.01, 1, 2000).double().square()
    curvatures[0] = -1e-5
    zeros = np.zeros(2000)
    report = analyze(*plain(lambda x, y: curvatures @ x**2 - y @ y, zeros, zeros), **budget)
    assert (report.kind, report.converged) == ("degenerate", False)
    assert report.products <= budget.get("products", 100)
    assert "did not converge within" in str(report)
    assert not report.curvature["C_min"] < -2e-5
    with pytest.raises(ValueError, match="only at an equilibrium"):
        report.suggest()


def test_a_singular_hessian_matrix_free():
    curvatures = torch.arange(600).double() % 3
    point = np.full(600, 1e-9)
    report = analyze(*plain(lambda x, y: curvatures @ x**2 - y @ y, point, point), products=1000)
    assert report.kind == "degenerate"
    assert report.lr_max == pytest.approx(0.5)
