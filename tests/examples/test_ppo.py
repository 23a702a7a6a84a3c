"""Training with examples/ppo.py, on each kind of task, bonus and collector."""

import subprocess
import sys
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from helpers import isolate_network

from torchrl_ec import ReachabilityNetwork, runs
from torchrl_ec.envs import TASKS
from torchrl_ec.plots.__main__ import main as draw_run
from torchrl_ec.runs.playback import load_curiosity

SCRIPT = Path(__file__).parents[2] / "examples" / "ppo.py"
GRID = "--task MiniGrid-Empty-5x5-v0"
BONUSES = ("ec", "ec-paper", "none", "etd", "e3b", "icm", "rnd", "oracle", "survival")


class TwoStepEnv(gymnasium.Env):
    """Has random observations. Three episodes in four return 1, and the fourth returns 0."""

    def __init__(self, action_space):
        self.action_space, self.step_count = action_space, 0
        self.observation_space = spaces.Dict(
            observation=spaces.Box(0, 1, (4,)),
            goal=spaces.Box(0, 1, (2,)),
            pixels=spaces.Box(0, 255, (32, 32, 3), np.uint8),
        )

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.step_count += 1
        is_done = self.step_count % 2 == 0
        reward = float(is_done and self.step_count % 8 > 0)
        return self.observation_space.sample(), reward, is_done, False, {}


@pytest.fixture
def register_task(monkeypatch):
    def register_with(action_space, reward_threshold=None):
        spec = EnvSpec("TwoStep-v0", lambda: TwoStepEnv(action_space), reward_threshold)
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
        return f"--task {spec.id}"

    return register_with


def read_summary(run_directory):
    return runs.read_json(run_directory / "summary.json")


def read_metrics(run_directory):
    return [{**row, "seconds": 0} for row in runs.read_log(run_directory)]


@pytest.mark.filterwarnings("error::FutureWarning", "error:.*(TorchRL|v0\\.1):DeprecationWarning")
@pytest.mark.parametrize(
    "flags",
    [
        *(f"--task {task}" for task in TASKS),
        *(f"--task {task}" for task in ("Ant-v5", "FrozenLake-v1", "Blackjack-v1")),
        "--task BabyAI-GoToObj-v0",
        *(
            f"--bonus {bonus}"
            for bonus in ("ec-paper", "none", "etd", "e3b", "icm", "rnd", "oracle")
        ),
        *(f"--task ant-no-reward --bonus {bonus}" for bonus in ("survival", "icm")),
        *(f"--tv {kind}" for kind in ("noise", "noise-action", "image-action")),
        "--tv image-action --bonus icm",
        f"""{GRID} --curiosity '{{"lifelong": true}}' --logger tensorboard""",
    ],
)
def test_every_task_and_bonus_runs(run_ppo, flags):
    run_directory = run_ppo(flags)
    summary = read_summary(run_directory)
    assert summary["frames"] == 128 and summary["seconds"] > 0 and summary["finished"]
    assert summary["solved_at"] is None and 0 <= summary["success_rate"] <= 1
    assert runs.read_log(run_directory)[-1]["frames"] == 128
    assert all((run_directory / name).exists() for name in ("curve.png", "policy.pt"))
    assert ("held_out_score" in summary) == ("--task maze-" in flags)
    has_position = "-v1" not in flags and "-v5" not in flags
    assert ("cells" in summary) == (run_directory / "coverage.json").exists() == has_position


@pytest.mark.gpu
@pytest.mark.parametrize("bonus", BONUSES)
@pytest.mark.parametrize("task", [GRID, "--tv noise-action", "--task ant-escape"])
def test_cuda_run_resumes_on_the_cpu(run_ppo, task, bonus):
    run_ppo(f"{task} --bonus {bonus} --device cuda")
    assert read_summary(run_ppo("--resume --frames 256"))["frames"] == 256
    assert read_summary(run_ppo("--resume --frames 384 --device cpu"))["frames"] == 384


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_full_network_of_the_paper_is_pretrained_and_saved(run_ppo, device):
    flags = "--bonus ec-paper --full-network --envs 1 --steps 64 --frames 80 --episode-steps 60"
    run_directory = run_ppo(f"{flags} --device {device} --curiosity '{{\"history\": 128}}'")
    network = ReachabilityNetwork.load(run_directory / "network.pt")
    assert network.architecture()["encoder"] == {
        "name": "ResNet18Encoder",
        "config": {"shape": [3, 120, 160], "embedding_dim": 512},
    }
    assert network.architecture()["comparator"]["name"] == "MLPComparator"
    assert network.updates == 1 and runs.read_log(run_directory)[-1]["bonus"] > 0
    assert runs.read_episode(run_directory)["pixels"].shape[1:] == (3, 120, 160)


def test_solved_run_has_a_working_policy_and_plots(run_ppo, monkeypatch):
    run_directory = run_ppo(
        f"""{GRID} --frames 40000 --stop-when-solved --curiosity '{{"k": 3}}'"""
    )
    summary = read_summary(run_directory)
    assert summary["frames"] - 1024 < summary["solved_at"] <= summary["frames"] < 40_000
    assert summary["success_rate"] >= 0.86 and summary["task_return"] < 1

    policy, env = runs.load_policy(run_directory / "policy.pt", 16)
    after = env.rollout(200, policy, break_when_any_done=False)["next"]
    assert after["info", "success"][after["done"].squeeze(-1)].mean() > 0.8

    monkeypatch.setattr(sys, "argv", ["plots", str(run_directory)])
    draw_run()
    names = ("episode.gif", "coverage.png", "reachability.png")
    assert all((run_directory / name).exists() for name in names)


def test_seed_determines_the_run(run_ppo, tmp_path):
    flags = f"""{GRID} --frames 2048 --minibatch 512 --curiosity '{{"warmup": 0}}' --seed"""
    first, second = (read_metrics(run_ppo(f"{flags} 1", tmp_path / name)) for name in "ab")
    assert first == second and first[-1]["bonus"] > 0
    assert read_metrics(run_ppo(f"{flags} 2 --frames 1024", tmp_path / "c"))[0] != first[0]


def test_given_network_is_not_trained(run_ppo, tmp_path):
    saved = run_ppo(f"{GRID} --bonus ec-paper --frames 4096") / "network.pt"
    used = run_ppo(f"{GRID} --bonus ec-paper --network {saved}", tmp_path / "b") / "network.pt"
    assert ReachabilityNetwork.load(used).updates == ReachabilityNetwork.load(saved).updates > 0


def test_the_papers_bonus_is_never_negative_on_the_ant(run_ppo):
    run_directory = run_ppo("--task ant-no-reward --bonus ec-paper")
    bonus = load_curiosity(run_directory).score(runs.read_episode(run_directory))
    assert bonus["next", "intrinsic_reward"].min() >= 0 < bonus["next", "intrinsic_reward"].max()


@pytest.mark.parametrize(
    "space",
    [spaces.MultiDiscrete([3, 2]), spaces.MultiBinary(2), spaces.Box(-1, 1, ())],
    ids=str,
)
def test_action_space_is_trained(run_ppo, register_task, space):
    assert read_summary(run_ppo(register_task(space)))["finished"]


def test_policy_scales_its_actions_and_reads_every_observation(run_ppo, register_task):
    policy, env = runs.load_policy(run_ppo(register_task(spaces.Box(10, 20, (1,)))), 64)
    state = env.reset()
    actions = policy(state.clone())["action"]
    assert 13 < actions.mean() < 17 and actions.std() > 1
    for key in ("observation", "goal", "pixels"):
        changed = state.clone().set(key, torch.zeros_like(state[key]))
        assert not policy.get_dist(changed).mean.equal(policy.get_dist(state).mean)


def test_in_keys_selects_the_observations_of_the_bonus(run_ppo, register_task):
    task = register_task(spaces.Discrete(2))
    run_directory = run_ppo(f"""{task} --curiosity '{{"in_keys": ["goal"]}}'""")
    assert list(ReachabilityNetwork.load(run_directory / "network.pt").in_keys) == ["goal"]


@pytest.mark.parametrize(("threshold", "solved_at"), [(0.7, 100), (0.8, None)])
def test_reward_threshold_applies_to_the_mean_return(run_ppo, register_task, threshold, solved_at):
    run_directory = run_ppo(f"{register_task(spaces.Discrete(2), threshold)} --bonus none")
    assert read_summary(run_directory)["solved_at"] == solved_at


@pytest.mark.parametrize("collector", ["local", pytest.param("ray", marks=pytest.mark.ray)])
def test_workers_learn_with_a_bonus(tmp_path, collector):
    flags = "--task CartPole-v1 --frames 12288 --workers 2 --collector"
    command = [sys.executable, SCRIPT, *flags.split(), collector, "--out", tmp_path]
    with tempfile.TemporaryDirectory() as short_path:
        command = isolate_network(command, short_path) if collector == "ray" else command
        process = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert process.returncode == 0, process.stderr
    assert collector == "ray" or "FutureWarning" not in process.stderr
    rows = runs.read_log(tmp_path)
    assert rows[0]["bonus"] == 0 < rows[-1]["bonus"]
    assert rows[-1]["task_return"] > 1.5 * rows[0]["task_return"]


def test_the_values_follow_a_drop_of_the_scale_of_the_bonus(import_example, tmp_path):
    ppo = import_example("ppo")

    def measure_value(final_alpha):
        def create_bonus(args, env):
            alphas, bonus = iter([1, final_alpha]), ppo.create_bonus(args, env)
            bonus.register_forward_hook(lambda *_: setattr(bonus, "alpha", next(alphas)))
            return bonus

        flags = {"envs": 2, "steps": 32, "frames": 128, "out": tmp_path / str(final_alpha)}
        ppo.train(ppo.Args("point-maze", "survival", alpha=1, **flags), create_bonus)
        policy, env = runs.load_policy(flags["out"] / "policy.pt")
        return policy(env.observation_spec.zero())["state_value"].item()

    assert measure_value(0.01) == pytest.approx(0.01 * measure_value(1), rel=0.01)
