"""`cross="finite-difference"`: the exact step up to truncation, on the same batch and random numbers."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from games import F64, RULES, Gan, assert_same, weights
from loops.tools import SGA, Pair, both_ways, displacement, stepper
from riemgame import Rule

CROSSES = ("autograd", "finite-difference")


@pytest.mark.parametrize("rule", RULES)
def test_it_gives_the_exact_steps_on_manifolds(rule):
    results = []
    for cross in CROSSES:
        model = Gan()
        opt, batches = model.optimizer(**RULES[rule], cross=cross), model.batches()
        for _ in range(3):
            opt.step(model, batches=batches)
        results.append(weights(opt))
    assert_same(*results, 1e-9)


@pytest.mark.parametrize("sampling", ["shared", "independent"])
def test_every_generator_is_replayed_and_ends_where_it_would_have(sampling):
    results = []
    for cross in CROSSES:
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        model, own = Gan(), torch.Generator().manual_seed(1)

        def game(model=model, own=own):
            real = torch.from_numpy(np.random.randn(8, 3)) + random.random()
            return model(real, torch.randn(8, 2, dtype=F64) + torch.rand(2, generator=own))

        opt = model.optimizer(**SGA | {"sampling": sampling}, cross=cross)
        for _ in range(3):
            opt.step(game)
        results.append([*weights(opt), game()])
    assert_same(*results, 1e-9)


def test_a_replay_after_a_later_evaluation_does_not_turn_the_generator_back():
    class Late(Rule):
        def step(self, game):
            e = game.evaluate(order=2)
            e.grad("min")
            game.move(min=e.cross("min", game.evaluate().grad("max")))

    draws = []
    for cross in CROSSES:
        torch.manual_seed(0)
        model = Gan()
        model.optimizer(rule=Late(), cross=cross).step(lambda m=model: m(*torch.randn(8, 5, dtype=F64).split(3, 1)))
        draws.append(torch.rand(3))
    assert_same(*draws)


@pytest.mark.parametrize(("options", "accumulate"), [({"cross": "finite-difference"}, 1), ({}, 2)])
def test_a_game_that_cannot_be_replayed_is_refused(options, accumulate):
    model = Gan()
    opt, batches = model.optimizer(**SGA, **options), model.batches()
    before = weights(opt)
    with pytest.raises(ValueError, match="batches="):
        opt.step(lambda: model(*next(batches)), accumulate=accumulate)
    assert_same(weights(opt), before)


def test_the_correction_is_close_in_float32():
    def correction(dtype, **options):
        model = Gan(dtype=dtype)
        opt = model.optimizer(**SGA | {"theta": 100.0, "lr": 0.001}, **options)
        start = weights(opt)
        opt.step(model, batches=model.batches())
        return displacement(opt, start)

    exact = correction(F64)
    assert (correction(torch.float32, cross="finite-difference") - exact).norm() < 1e-3 * exact.norm()


@both_ways
def test_units_that_cross_a_kink_add_no_spike(compiled):
    """In float32 the weights are shifted so far that many units would."""
    results = []
    for cross in CROSSES:
        torch.manual_seed(0)
        g = nn.Sequential(nn.Linear(4, 64), nn.ReLU(inplace=True), nn.Linear(64, 8))
        d = nn.Sequential(nn.Linear(8, 64), nn.LeakyReLU(0.2), nn.Linear(64, 1))
        model = Pair(g, d, torch.float32)
        opt = model.optimizer(**SGA | {"theta": 1e3, "lr": 1e-3}, cross=cross)
        start = weights(opt)
        stepper(opt, model, compiled and cross != "autograd")(torch.randn(32, 8), torch.randn(32, 4))
        results.append(displacement(opt, start))
    assert (results[1] - results[0]).norm() < 0.005 * results[0].norm()


def test_a_compiled_step_replays_its_noise():
    results = []
    for cross in CROSSES:
        model = Gan()
        opt = model.optimizer(**SGA, asymptotic=True, cross=cross)
        step = stepper(opt, lambda m=model: m(*torch.randn(8, 5, dtype=F64).split(3, 1)), cross != "autograd")
        torch.manual_seed(1)  # on a CPU, a compiled step draws what an eager one does
        for _ in range(2):
            step()
        results.append(weights(opt))
    assert_same(*results, 1e-9)
