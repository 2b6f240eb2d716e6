"""Run these with the plugin installed: they reach it by name, as a user does."""

import math

import pytest
import torch

import riemgame
from riemgame.testing import parametrize_checks


@parametrize_checks("riemgame_template")
def test_riemgame_checks(check):
    check()


def leaf(*values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def test_a_step_of_the_rule_by_hand():
    x, y = leaf(1), leaf(1)
    opt = riemgame.GameOptimizer([x], [y], rule="long_extragradient", reach=3, lr=0.1)
    opt.step(lambda: x @ y)  # the trial reaches (0.7, 1.3)
    assert (x.item(), y.item()) == pytest.approx((0.87, 1.07))


def test_a_long_step_turns_by_45_degrees():
    x, y = leaf(0), leaf(1, 0)
    opt = riemgame.GameOptimizer([x], [{"params": [y], "manifold": "sphere", "retraction": "capped"}], lr=1e6)
    opt.step(lambda: x.sum() + y[1])
    assert y.tolist() == pytest.approx([math.sqrt(0.5)] * 2)


def test_the_measure_gives_a_norm_for_each_player():
    opt = riemgame.GameOptimizer([leaf(3), leaf(4)], [leaf(5, 12)], lr=0.1)
    measure = riemgame.lookup("measure", "weight_norms")(experiment=None)
    assert measure(None, opt) == pytest.approx({"min_norm": 5, "max_norm": 13})
