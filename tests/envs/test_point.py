import numpy as np
import pytest

from torchrl_ec.envs.point import PointMaze


@pytest.mark.parametrize(("variant", "size"), [("maze", 4), ("maze-drift", 12)])
def test_the_goal_is_reachable_only_along_the_corridor(variant, size):
    env = PointMaze(variant)
    observation, _ = env.reset(seed=0)
    assert observation.shape == (size,)
    for _ in range(50):
        observation, *_ = env.step(np.float32([1, 0]))
    assert 3.7 < observation[0] < 4
    rewards, is_done = [], False
    for waypoint in [(3.5, 3.5), (1.5, 3.5), (1.5, 5.5), (5.5, 5.5), (5.5, 0.5)]:
        while not is_done and np.abs(offset := waypoint - observation[:2]).max() > 0.3:
            action = (2 * offset - 6 * observation[2:4]).clip(-1, 1)
            observation, reward, terminated, truncated, _ = env.step(action)
            rewards.append(reward)
            is_done = terminated or truncated
    assert terminated and sum(rewards) == rewards[-1] == 1


def test_the_drifting_features_ignore_the_action():
    features = []
    for force in (-1, 1):
        env = PointMaze("maze-drift")
        env.reset(seed=0)
        features.append(np.stack([env.step(np.float32([force, 0]))[0][4:] for _ in range(9)]))
    assert np.array_equal(*features) and features[0].std(0).all()
