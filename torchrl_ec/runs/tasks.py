"""Builds a run's env and policy from its settings, and stores both in ``policy.pt``."""

from __future__ import annotations

import math
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase, TransformedEnv

from torchrl_ec.envs import TASKS, make_env
from torchrl_ec.networks.encoders import MIN_IMAGE_SIZE
from torchrl_ec.runs import files
from torchrl_ec.runs.actions import RecentActions
from torchrl_ec.runs.policy import ActorCritic
from torchrl_ec.runs.settings import get_task_settings

_ENV_SETTINGS = ("task", "tv", "maze_size", "episode_steps", "full_network", "policy")
_PAPER_RESOLUTION = 120, 160
EVALUATION_SEED_OFFSET = 2 * 10**6
_EVALUATION_STEPS = 1000


def create_env(
    config: Mapping[str, Any],
    num_envs: int,
    seed: int | None,
    *,
    held_out: bool = False,
    renders: bool = False,
) -> TransformedEnv:
    """Builds the task of a run's ``config``, with the action history that its policy reads."""
    options = {"tv": config["tv"], "seed": seed, "episode_steps": config["episode_steps"]}
    if get_task_settings(config["task"]).is_procedural_maze:
        options |= {"size": config["maze_size"], "held_out": held_out}
    if config.get("full_network") and config["task"] in TASKS:
        options["resolution"] = _PAPER_RESOLUTION
    if renders and config["task"] not in TASKS:
        options["render_mode"] = "rgb_array"
    env = make_env(config["task"], num_envs, **options)
    return env.append_transform(RecentActions(env.action_spec, config["policy"]["scale_actions"]))


def get_observation_keys(env: EnvBase) -> list[str]:
    return [key for key in env.observation_spec if key not in ("info", "recent_actions")]


def get_bonus_keys(env: EnvBase) -> list[str]:
    """Returns the observations for a bonus: the pixels, or else all but the episode's mission."""
    keys = get_observation_keys(env)
    return ["pixels"] if "pixels" in keys else [key for key in keys if key != "mission"]


def choose_policy_inputs(task: str, env: EnvBase) -> dict[str, str]:
    """Returns the encoder of each observation that the policy reads."""
    overrides, inputs = get_task_settings(task).policy_inputs, {}
    for key in get_observation_keys(env):
        spec = env.observation_spec[key]
        shape = spec.shape[1:]
        is_image = len(shape) == 3 and sorted(shape)[1] >= MIN_IMAGE_SIZE
        default = "image" if is_image and spec.dtype == torch.uint8 else "vector"
        if kind := overrides.get(key, default):
            inputs[key] = kind
    return inputs


def save_policy(path: Path, policy: ActorCritic, config: Mapping[str, Any]) -> None:
    content = {
        "format_version": files.FORMAT_VERSION,
        "config": {name: config[name] for name in _ENV_SETTINGS},
        "state_dict": {name: tensor.cpu() for name, tensor in policy.state_dict().items()},
    }
    files.write_tensors(path, content)


def load_policy(
    path: files.PathLike,
    num_envs: int = 1,
    *,
    seed: int | None = None,
    held_out: bool = False,
    renders: bool = False,
) -> tuple[ActorCritic, TransformedEnv]:
    """Loads a run's policy, and builds the env that it was trained on. Both are on the CPU.

    The env has no bonus. A task of the form ``package:Id`` imports that package.

    Args:
        path: a ``policy.pt``, or the run directory that contains it.
        num_envs: the env's batch size.
        seed: seeds the env. Defaults to torch's initial seed.
        held_out: for a ``maze-*`` task, use mazes that training never generates.
        renders: create a Gymnasium env with ``render_mode="rgb_array"``.
    """
    path = Path(path, "policy.pt") if Path(path).is_dir() else Path(path)
    hint = "Name the policy.pt of a run of examples/ppo.py. Resuming a run writes one."
    if not path.is_file():
        raise FileNotFoundError(f"There is no {path}. {hint}")
    try:
        content = torch.load(path, "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
        raise files.RunError(f"Cannot read {path}. {hint}") from error
    if not isinstance(content, dict) or "policy" not in content.get("config", {}):
        raise files.RunError(f"{path} contains no policy. {hint}")
    config = files.remove_format_version(path, content)["config"]
    env = create_env(config, num_envs, seed, held_out=held_out, renders=renders)
    with torch.random.fork_rng(devices=[]):
        policy = ActorCritic(env, **config["policy"])
    policy.load_state_dict(content["state_dict"])
    return policy.requires_grad_(False), env


def evaluate_policy(
    path: Path, config: Mapping[str, Any]
) -> tuple[TensorDictBase, dict[str, float]]:
    """Returns a new episode of the policy in ``path`` and, for mazes, its ``held_out_score``."""
    is_maze = get_task_settings(config["task"]).is_procedural_maze
    episode_count = config["held_out_episodes"] if is_maze else 0
    env_count = max(1, min(config["envs"], episode_count))
    seed = config["seed"] + EVALUATION_SEED_OFFSET
    policy, env = load_policy(path, env_count, seed=seed, held_out=True)
    step_count = config["episode_steps"] or _EVALUATION_STEPS
    scores = []
    try:
        for _ in range(max(1, math.ceil(episode_count / env_count))):
            rollout = env.rollout(step_count, policy)
            scores.append(rollout["next", "info", "score"][:, -1])
    finally:
        env.close()
    if not episode_count:
        return rollout[0], {}
    return rollout[0], {"held_out_score": torch.cat(scores)[:episode_count].mean().item()}
