"""Plays a run's saved policy, and restores its bonus for display."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.checkpoint import Checkpoint, CheckpointRotation

from torchrl_ec import EpisodicCuriosityTransform, ReachabilityNetwork
from torchrl_ec.runs.run import StateReceiver
from torchrl_ec.runs.settings import get_task_settings, read_config
from torchrl_ec.runs.tasks import load_policy

_MAX_ENVS = 16
# An env without a step limit would otherwise never return.
_MAX_EPISODE_STEPS = 100_000


def play_episodes(run_directory: Path, count: int, seed: int) -> Iterator[dict[str, float]]:
    """Yields the final metrics of ``count`` episodes of the policy, without any bonus.

    Each env plays a fixed number of them, so that short episodes are not overrepresented.
    """
    env_count = min(count, _MAX_ENVS)
    remaining = torch.arange(count).remainder(env_count).bincount()
    policy, env = load_policy(run_directory, env_count, seed=seed, held_out=True)
    with contextlib.closing(env):
        state, step_counts = env.reset(), torch.zeros(env_count)
        while remaining.any():
            step, state = env.step_and_maybe_reset(policy(state))
            is_done = step["next", "done"][:, 0]
            for row in (is_done & (remaining > 0)).nonzero()[:, 0].tolist():
                remaining[row] -= 1
                info = step["next", "info"][row].exclude("position")
                yield {name: float(value) for name, value in info.items()}
            step_counts = (step_counts + 1) * ~is_done
            if step_counts.max() >= _MAX_EPISODE_STEPS:
                raise ValueError(
                    f"An episode did not end in {_MAX_EPISODE_STEPS:,} steps. Train with "
                    "--episode-steps, so that the task has a limit."
                )


def record_episode(
    run_directory: Path, seed: int, max_steps: int
) -> tuple[TensorDictBase, list[np.ndarray] | None]:
    """Returns one episode, and the env's rendering before each step, if it has one."""
    policy, env = load_policy(run_directory, seed=seed, held_out=True, renders=True)
    simulator, renderings = env.base_env.simulators[0], []

    def render_state(*_: object) -> None:
        if simulator.render_mode == "rgb_array":
            image = simulator.render()
            stride = -(-max(image.shape) // 400)
            renderings.append(image[::stride, ::stride].copy())

    policy.register_forward_pre_hook(render_state)
    with contextlib.closing(env):
        return env.rollout(max_steps, policy)[0], renderings or None


def load_curiosity(run_directory: Path) -> EpisodicCuriosityTransform | None:
    """Returns the run's episodic curiosity, or None if the run had another bonus."""
    config = read_config(run_directory)
    if config["bonus"] not in ("ec", "ec-paper"):
        return None
    if not (run_directory / "network.pt").exists():
        raise FileNotFoundError(
            f"There is no network.pt in {run_directory}. Finish the run with --resume."
        )
    network = ReachabilityNetwork.load(run_directory / "network.pt").requires_grad_(False)
    # These apply only to training, and are rejected beside a given network.
    options = config["curiosity"] | {"k": None, "history": None}
    options |= {} if config["alpha"] is None else {"alpha": config["alpha"]}
    if config["bonus"] == "ec-paper":
        defaults = get_task_settings(config["task"]).get_paper_options(trains_network=False)
        return EpisodicCuriosityTransform.paper(network, **defaults | options)
    curiosity = EpisodicCuriosityTransform(network, **options)
    # The history, the standardisation and the scale are only in the checkpoint.
    path = CheckpointRotation(run_directory / "checkpoints", keep_last=2).latest()
    if path is not None and not network.is_classifier:
        Checkpoint(bonus=(saved := StateReceiver())).load(
            path, components={"bonus"}, map_location="cpu"
        )
        names = ("pipeline.scorer.distance_rule.", "pipeline.auto_scale.")
        statistics = {key: value for key, value in saved.items() if key.startswith(names)}
        curiosity.load_state_dict(curiosity.state_dict() | statistics)
    return curiosity
