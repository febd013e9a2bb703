"""Each rule of warm-up, on arrays."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from probgraph.inference.mcmc.adaptation import rules
from probgraph.inference.mcmc.kernels.metric import DrawsAndGradients, Metric
from probgraph.inference.mcmc.state import AdaptedState

SIZE = 16  # so the natural step size is 0.5


def chains(count, **fields):
    positions = np.arange(count)[:, None] * np.ones(SIZE)
    state = AdaptedState.at(positions, np.empty(0))
    return state._replace(**{name: np.array(x, float) for name, x in fields.items()})


def normal_window(scales, draws=200):
    """Each chain in a normal of mass 1 with its own scale: lp, and the draws with gradients."""
    scales = np.array(scales, float)[:, None, None]
    z = np.random.default_rng(0).normal(size=(len(scales), draws, SIZE))
    return (-0.5 * z**2 - np.log(scales)).sum(axis=2), DrawsAndGradients(z * scales, -z / scales)


def test_a_chain_is_climbing_if_it_rises_by_more_than_it_fluctuates():
    lp, _ = normal_window([1, 1, 1])
    lp += np.outer([0, 40, -40], np.linspace(0, 1, 200))
    assert rules.are_climbing(lp, SIZE).tolist() == [False, True, False]


def test_a_chain_is_behind_only_if_it_lacks_both_density_and_mass():
    lp, draws = normal_window([1e-3, 1, 1])
    lp[2] -= 100
    assert rules.are_behind(lp, draws).tolist() == [False, False, True]


def test_a_lower_rank_ignores_one_chain_that_is_far_ahead():
    lp, draws = normal_window([1] * 5)
    lp[0] += 100
    assert rules.are_behind(lp, draws).sum() == 4
    assert not rules.are_behind(lp, draws, rank=1).any()


def test_chains_agree_unless_their_levels_differ():
    lp, _ = normal_window([1] * 4)
    assert rules.agree(lp)
    assert not rules.agree(lp + np.array([[0], [0], [0], [10]]))


def test_pooling_thins_every_chain_alike():
    x = np.arange(24.0).reshape(2, 12, 1)
    pooled = rules.pool([DrawsAndGradients(x, -x), DrawsAndGradients(x[:1], -x[:1])], 9)
    assert pooled.positions.ravel().tolist() == [0, 4, 8, 12, 16, 20, 0, 4, 8]
    assert_allclose(pooled.gradients, -pooled.positions)


def test_each_chain_that_moved_gets_its_own_diagonal():
    _, draws = normal_window([0.1, 10, 5, 7], draws=6)
    draws.positions[2] = 0
    fitted = rules.fit_own_diagonals(chains(4), draws, np.array([True, True, True, False]))
    assert_allclose(fitted.scales, np.outer([0.1, 10, 1, 1], np.ones(SIZE)))


def test_the_further_a_new_metric_is_the_less_tuning_is_kept():
    before = chains(4, step_sizes=[0.1] * 4, reversals=[9] * 4)
    new = {i: Metric.diagonal(np.full(SIZE, scale)) for i, scale in enumerate([1.2, 2, 0.25])}
    after = rules.replace_metrics(before, new)
    assert after.step_sizes.tolist() == [0.1, 0.1, 0.5, 0.1]
    assert after.reversals.tolist() == [6, 2, 0, 9]
    assert after.max_steps == before.max_steps
    assert rules.rescale_metrics(before, np.full(SIZE, 4.0), []).max_steps == 4.5
    assert (before.scales == 1).all()


def test_step_sizes_are_averaged_except_for_an_outlier():
    before = chains(5, step_sizes=[0.2, 0.4, 0.8, 0.01, 0.3])
    after = rules.share_step_size(before, np.arange(5) < 4, max_ratio=3)
    assert_allclose(after.step_sizes, [0.4, 0.4, 0.4, 0.01, 0.3])


@pytest.mark.parametrize(("large", "factor"), [(0, 1), (1, 1), (8, 0.5**0.5), (400, 0.55)])
def test_large_energy_errors_shorten_the_step(large, factor):
    assert rules.safety_factor(np.where(np.arange(400) < large, 6, 1)) == pytest.approx(factor)


def test_a_copied_chain_takes_its_donors_position_and_step_size():
    before = chains(4, step_sizes=[1, 2, 3, 4], reversals=[5] * 4, lp=[0, -1, -2, -3])
    after = rules.copy_chains(before, np.arange(4) >= 2, donors=np.arange(4) < 2)
    assert after.positions[:, 0].tolist() == (-after.lp).tolist() == [0, 1, 0, 1]
    assert after.step_sizes.tolist() == [1, 2, 1, 2]
    assert after.reversals.tolist() == [5, 5, 0, 0]


def test_a_huge_step_size_moves_into_the_metric():
    before = chains(2, step_sizes=[0.5, 1e39])
    after = rules.absorb_long_steps(before)
    assert after.step_sizes.max() <= 1
    assert_allclose(*(x.scales * x.step_sizes[:, None] for x in (before, after)))


def test_a_runaway_chain_is_refused_at_a_limit_that_suits_the_precision():
    rules.require_proper(np.array([[1e30]]), np.dtype("float64"))
    with pytest.raises(ValueError, match="probably improper"):
        rules.require_proper(np.array([[1e30]]), np.dtype("float32"))
