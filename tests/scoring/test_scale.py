"""The scale of the bonus under alpha="auto"."""

import pytest
import torch
from helpers import WalkEnv, create_episodes, create_fixed_network
from torchrl.envs import RewardScaling

from torchrl_ec import EpisodicCuriosityTransform


def measure_scale(*reward_batches, **options):
    transform = EpisodicCuriosityTransform(create_fixed_network(), lifelong=False, **options)
    for rewards in reward_batches:
        transform(create_episodes(torch.randn(32, 65, 2).cumsum(1), rewards=rewards))
    return transform.health()["scale"]


def create_goals(count, size=1.0):
    rewards = torch.zeros(32, 64)
    rewards[:count, -1] = size
    return rewards


@pytest.mark.parametrize("size", [0, 1e-4, -1e-4])
@pytest.mark.parametrize("is_noisy", [False, True])
def test_a_small_shaping_reward_does_not_suppress_the_bonus(size, is_noisy):
    batches = [size * (torch.rand(32, 64) if is_noisy else torch.ones(32, 64)) for _ in range(4)]
    assert 0.005 < measure_scale(*batches) <= 0.01


@pytest.mark.parametrize("size", [0.01, 1, 100])
def test_the_scale_is_proportional_to_a_sparse_goal(size):
    expected = size * measure_scale(create_goals(1))
    assert measure_scale(create_goals(1, size)) == pytest.approx(expected, rel=1e-3)
    assert measure_scale(create_goals(1), task_reward_scale=size) == pytest.approx(
        expected, rel=1e-3
    )


def test_one_huge_reward_does_not_determine_the_scale():
    batches = [create_goals(2)] * 10
    assert measure_scale(*batches, create_goals(1, 1e6)) < 3 * measure_scale(*batches)


def test_the_scale_follows_a_cost_on_each_step_or_action():
    assert measure_scale(torch.full((32, 64), -5.0)) == pytest.approx(0.5)
    action_costs = -10 * torch.randn(32, 64).square()
    assert measure_scale(action_costs) > 0.25 * action_costs.std()


@pytest.mark.parametrize("offset", [-1, 0, 1])
def test_the_scale_declines_as_the_return_improves_and_recovers_if_it_falls(offset):
    failed, solved = ([create_goals(count, 20) + offset] * 2 for count in (1, 32))
    initial = measure_scale(*failed)
    assert measure_scale(*failed, *solved) < 0.1 * initial
    assert measure_scale(*failed, *solved, *failed) == pytest.approx(initial, rel=0.2)


def test_an_explicit_alpha_is_fixed():
    assert (
        measure_scale(create_goals(0), create_goals(32, 50), create_goals(32, 50), alpha=0.3) == 0.3
    )


def test_stepping_and_batches_measure_the_same_returns():
    live, learner = (EpisodicCuriosityTransform(create_fixed_network()) for _ in range(2))
    env = WalkEnv([7, 20, 33] * 11).append_transform(RewardScaling(0, 2)).append_transform(live)
    for batch in env.rollout(120, break_when_any_done=False).split(30, 1):
        learner(batch)
    for transform in (live, learner):
        assert set(transform.pipeline.auto_scale.returns[-100:].tolist()) == {-14, -40, -66}
