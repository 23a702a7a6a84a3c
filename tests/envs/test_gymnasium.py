"""The spaces and the info of arbitrary Gymnasium envs."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from torchrl.envs import check_env_specs

from torchrl_ec.envs import make_env
from torchrl_ec.envs.batch import SimulatorBatch

BINARY_SPACE = spaces.Discrete(2)


class RecordingEnv(gymnasium.Env):
    def __init__(self, action_space=BINARY_SPACE, observation_space=BINARY_SPACE, info=None):
        self.action_space, self.observation_space = action_space, observation_space
        self.info, self.actions = info or {}, []

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), self.info

    def step(self, action):
        self.actions.append(action)
        return self.observation_space.sample(), 0.0, False, False, self.info


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([3, 2], start=[5, -1]),
        spaces.MultiDiscrete([[2, 3], [4, 2]]),
        spaces.MultiBinary(3),
        spaces.Box(-1, 1, ()),
        spaces.Box(10, 20, (2, 2)),
        spaces.Box(0, 5, (2,), np.int64),
    ],
    ids=str,
)
def test_actions_belong_to_their_space(space):
    simulator = RecordingEnv(space)
    env = SimulatorBatch([simulator, RecordingEnv(space)])
    check_env_specs(env)
    env.rollout(20)
    assert all(map(space.contains, simulator.actions))
    assert len(np.unique(simulator.actions)) > 1


def test_unsupported_action_space_is_reported():
    with pytest.raises(TypeError, match="ActionWrapper"):
        SimulatorBatch([RecordingEnv(spaces.Dict(move=BINARY_SPACE))])


@pytest.mark.parametrize(
    "position", [None, 0.5, np.float32(1), np.array(1.0), [1.0], "12", {"x": 1}, [np.nan, 0]]
)
def test_position_without_two_coordinates_is_omitted(position):
    env = SimulatorBatch([RecordingEnv(info={"position": position})])
    assert set(env.rollout(2)["next", "info"].keys()) == {"score", "success", "task_return"}


def test_position_uses_its_first_two_coordinates():
    env = SimulatorBatch([RecordingEnv(info={"position": (1.5, -2, 7)})])
    info = env.rollout(2)["next", "info"][0, -1]
    assert info["position"].tolist() == [1.5, -2] and info["cells"] == 1


def test_dropped_text_is_reported():
    space = spaces.Dict(state=BINARY_SPACE, instruction=spaces.Text(5))
    with pytest.warns(UserWarning, match="instruction"):
        env = SimulatorBatch([RecordingEnv(observation_space=space)])
    assert set(env.observation_spec.keys()) == {"state", "info"}


@pytest.mark.parametrize(
    "task", ["MountainCar-v0", "minigrid:MiniGrid-Empty-8x8-v0", "doom-sparse"]
)
def test_episode_steps_truncates_every_task(task):
    env = make_env(task, episode_steps=3)
    rollout = env.rollout(10)
    env.close()
    assert rollout["next", "truncated"].flatten().tolist() == [False, False, True]
