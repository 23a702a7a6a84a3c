"""MiniGrid tasks, compared with the minigrid package."""

import gymnasium
import numpy as np
import pytest

from torchrl_ec.envs import make_env


@pytest.mark.parametrize(
    "task",
    [
        "MiniGrid-DoorKey-5x5-v0",
        "MiniGrid-MultiRoom-N2-S4-v0",
        "MiniGrid-KeyCorridorS3R1-v0",
        "MiniGrid-ObstructedMaze-1Dlhb-v0",
        "MiniGrid-Dynamic-Obstacles-6x6-v0",
        "MiniGrid-RedBlueDoors-6x6-v0",
        "BabyAI-PutNextS5N2Carrying-v1",
    ],
)
def test_observations_equal_those_of_the_package(task):
    simulator, reference = make_env(task).simulators[0], gymnasium.make(task)
    actions = np.random.default_rng(0).integers(reference.action_space.n, size=2000)
    is_done = True
    for seed, action in enumerate(actions.tolist()):
        if is_done:
            actual, expected = simulator.reset(seed=seed), reference.reset(seed=seed)
            assert np.array_equal(actual[0]["observation"], expected[0]["image"])
        actual, expected = simulator.step(action), reference.step(action)
        assert np.array_equal(actual[0]["observation"], expected[0]["image"])
        assert actual[1:4] == expected[1:4]
        assert simulator.position == tuple(reference.unwrapped.agent_pos)
        is_done = expected[2] or expected[3]


@pytest.mark.parametrize("task", ["MiniGrid-Fetch-5x5-N2-v0", "BabyAI-GoToObj-v0"])
def test_different_missions_have_different_encodings(task):
    env = make_env(task, 16)
    encodings = env.reset()["mission"]
    missions = {simulator.unwrapped.mission for simulator in env.simulators}
    assert len(encodings.unique(dim=0)) == len(missions) > 1


def test_package_prefix_has_no_effect_and_a_constant_mission_is_omitted():
    task = "MiniGrid-DoorKey-5x5-v0"
    plain, prefixed = (make_env(name, seed=0).reset() for name in (task, f"minigrid:{task}"))
    assert (plain == prefixed).all() and "mission" not in plain
