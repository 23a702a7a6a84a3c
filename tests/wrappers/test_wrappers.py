"""The Gymnasium and Stable-Baselines3 wrappers, against the real libraries."""

import random

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import compute_reference_distances, create_fixed_network
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from torchrl_ec import EpisodicCuriosityTransform, ReachabilityNetwork
from torchrl_ec.wrappers.gymnasium import EpisodicCuriosity, VectorEpisodicCuriosity
from torchrl_ec.wrappers.sb3 import CuriosityCallback, VecEpisodicCuriosity


class RecordedWalk(gymnasium.Env):
    """A random walk that reuses its array, and records each episode's observations."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(2)

    def __init__(self, seed):
        self.rng, self.position, self.episodes = np.random.default_rng(seed), np.zeros(2, "f4"), []

    def reset(self, *, seed=None, options=None):
        self.position[:], self.length = self.rng.normal(size=2), self.rng.integers(1, 25)
        self.episodes.append([self.position.copy()])
        return self.position, {}

    def step(self, action):
        self.position += 0.3 * self.rng.normal(size=2)
        self.episodes[-1].append(self.position.copy())
        is_done = bool(len(self.episodes[-1]) > self.length)
        return self.position, -1, is_done and self.length % 2 == 0, is_done, {}


def step_single(envs, options, step_count):
    rows = []
    for index, env in enumerate(envs):
        env = EpisodicCuriosity(gymnasium.wrappers.Autoreset(env) if index else env, **options)
        env.reset()
        rows.append([])
        was_done = False
        for _ in range(step_count):
            _, reward, _, is_done, _ = env.step(0)
            rows[-1] += [] if index and was_done else [reward]
            if (was_done := is_done) and not index:
                env.reset()
    return rows


def step_vector(envs, options, step_count, mode):
    factories = [lambda env=env: env for env in envs]
    env = VectorEpisodicCuriosity(
        SyncVectorEnv(factories, copy=False, autoreset_mode=mode), **options
    )
    env.reset()
    rows, was_done = [[] for _ in envs], np.zeros(len(envs), bool)
    for _ in range(step_count):
        _, rewards, _, is_done, infos = env.step(np.zeros(len(envs), int))
        assert np.allclose(rewards, infos["intrinsic_reward"] + infos["extrinsic_reward"])
        assert not rewards[was_done].any()
        for index in np.flatnonzero(~was_done):
            rows[index].append(rewards[index])
        was_done = is_done & (mode is AutoresetMode.NEXT_STEP)
        if mode is AutoresetMode.DISABLED and is_done.any():
            env.reset(options={"reset_mask": is_done.copy()})
    return rows


def step_sb3(envs, options, step_count):
    env = VecEpisodicCuriosity(DummyVecEnv([lambda env=env: env for env in envs]), **options)
    env.reset()
    return np.array([env.step(np.zeros(len(envs), int))[1] for _ in range(step_count)]).T


@pytest.mark.parametrize("interface", ["single", "sb3", *AutoresetMode])
@pytest.mark.parametrize("seed", range(3))
def test_each_env_gets_the_bonus_of_its_episode_run_alone(interface, seed):
    rng = random.Random(seed)
    envs, capacity = (
        [RecordedWalk(10 * seed + i) for i in range(rng.randint(2, 4))],
        rng.choice([5, 80]),
    )
    options = {"network": create_fixed_network(), "alpha": 1, "capacity": capacity}
    step = {"single": step_single, "sb3": step_sb3}.get(interface)
    rows = step(envs, options, 60) if step else step_vector(envs, options, 60, interface)
    for env, rewards in zip(envs, rows, strict=True):
        expected = []
        for index, episode in enumerate(env.episodes):
            bonuses = compute_reference_distances(episode, capacity)
            if index < len(env.episodes) - 1 or len(episode) > env.length:
                bonuses[-1] = 0
            expected += bonuses
        np.testing.assert_allclose(np.add(rewards, 1), expected, atol=1 / 32 + 1e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("FrozenLake-v1", {}),
        ("Pendulum-v1", {}),
        ("Blackjack-v1", {"in_keys": ["0", "1"]}),
        ("minigrid:MiniGrid-Empty-5x5-v0", {}),
    ],
)
def test_any_usual_space_works(name, options):
    env = VectorEpisodicCuriosity(gymnasium.make_vec(name, 32, "sync"), warmup=0, **options)
    env.reset(seed=0)
    bonuses = [env.step(env.action_space.sample())[-1]["intrinsic_reward"] for _ in range(40)]
    assert np.isfinite(bonuses).all() and np.any(bonuses)
    network = ReachabilityNetwork.from_spec(env.single_observation_space, options.get("in_keys"))
    assert network.architecture() == env.curiosity.network.architecture()


def test_the_wrong_kind_of_env_or_option_is_rejected():
    single, vector = gymnasium.make("CartPole-v1"), gymnasium.make_vec("CartPole-v1", 2)
    for wrap, message in [
        (lambda: EpisodicCuriosity(vector), "VectorEpisodicCuriosity"),
        (lambda: VectorEpisodicCuriosity(single), "Wrap it in EpisodicCuriosity"),
        (lambda: VecEpisodicCuriosity(single), "make_vec_env"),
        (lambda: EpisodicCuriosity(single, EpisodicCuriosityTransform(), alpha=1), "alpha"),
        (lambda: ReachabilityNetwork.from_spec(spaces.Text(5)), "fixed shape"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            wrap()


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_sb3_trains_logs_and_keeps_the_monitors_return(algorithm, tmp_path):
    venv = VecNormalize(VecEpisodicCuriosity(make_vec_env("MountainCar-v0", 8), warmup=0))
    options = {"n_steps": 128, "n_epochs": 1} if algorithm is PPO else {"train_freq": 32}
    model = algorithm("MlpPolicy", venv, seed=0, **options)
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(2048, CuriosityCallback())
    assert "curiosity/bonus" in (tmp_path / "progress.csv").read_text()
    assert {episode["r"] + episode["l"] for episode in model.ep_info_buffer} == {0}
    assert venv.venv.curiosity.network.updates > 0


def test_sb3_saves_loads_and_evaluates(tmp_path):
    def collect_rewards(venv, step_count):
        venv.seed(0), venv.reset()
        actions = np.random.default_rng(0).integers(3, size=(step_count, 32))
        return np.array([venv.step(action)[1] for action in actions])

    original = VecEpisodicCuriosity(make_vec_env("MountainCar-v0", 32), warmup=0, capacity=20)
    collect_rewards(original, 47)
    original.save(path := tmp_path / "new" / "curiosity.pt")
    loaded = VecEpisodicCuriosity.load(path, make_vec_env("MountainCar-v0", 32))
    rewards = collect_rewards(loaded, 10)
    assert loaded.curiosity.capacity == 20 and rewards.std() > 0
    assert np.array_equal(rewards, collect_rewards(original, 10))
    assert (loaded.get_original_reward() == -1).all()
    loaded.training, expected = (
        False,
        {k: v.clone() for k, v in loaded.curiosity.state_dict().items()},
    )
    assert (collect_rewards(loaded, 30) == -1).all()
    torch.testing.assert_close(dict(loaded.curiosity.state_dict()), expected)
    path.write_bytes(b"text")
    with pytest.raises(ValueError, match="not a saved wrapper"):
        VecEpisodicCuriosity.load(path, original.venv)
